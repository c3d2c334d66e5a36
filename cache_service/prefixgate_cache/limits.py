"""Packs claims and reports for lua/limits.lua, and unpacks its verdicts."""

import struct

from prefixgate.internal.v1 import limits_pb2 as pb

_LIMITS = struct.Struct("<4d")
_CLAIM = struct.Struct("<6d")
_REPORT = struct.Struct("<2d")
_TOTALS, _SECOND = struct.Struct("<2d"), struct.Struct("<3d")
_VERDICT, _WINDOW_USE = struct.Struct("<B?dQI?"), struct.Struct("<QQd?")


def limit_keys(prefix: str, limits: pb.Limits) -> list[str]:
    """Returns the keys of the tenant's window, the key's window and the slots."""
    return [f"{prefix}rate", f"{prefix}rate:{limits.key}", f"{prefix}slots"]


def pack_claim(claim: pb.Claim) -> bytes:
    limits, tokens = claim.limits, (claim.input_tokens, claim.output_tokens, claim.public_tokens)
    sizes = _CLAIM.pack(limits.max_concurrent_requests, *tokens, claim.block_size, claim.run_tokens)
    return _pack_limits(limits) + sizes + _sized(claim.slots) + _sized(claim.ended_slots)


def pack_report(report: pb.Report, now: float) -> list[bytes]:
    """Returns the arguments of report.lua."""
    head = _pack_limits(report.limits) + _REPORT.pack(report.tokens, report.wanted_tokens)
    slots = _sized(report.held_slots) + _sized(report.ended_slots)
    return [head + slots, *(_pack_part(window, now) for window in report.windows)]


def unpack_verdict(packed: bytes, verdict: pb.Verdict) -> None:
    """Fills `verdict`."""
    (
        verdict.exceeded,
        verdict.is_keys,
        verdict.retry_seconds,
        verdict.input_tokens,
        verdict.num_slots,
        verdict.is_crowded,
    ) = _VERDICT.unpack_from(packed)
    for requests, tokens, left, has_own in _WINDOW_USE.iter_unpack(packed[_VERDICT.size :]):
        verdict.windows.add(requests=requests, tokens=tokens, seconds_left=left, has_own=has_own)


def _pack_limits(limits: pb.Limits) -> bytes:
    numbers = _LIMITS.pack(
        limits.requests_per_minute,
        limits.tokens_per_minute,
        limits.key_requests_per_minute,
        limits.key_tokens_per_minute,
    )
    return numbers + _sized(limits.gateway_id.encode())


def _pack_part(window: pb.Window, now: float) -> bytes:
    seconds = [(now - each.age_seconds, each.requests, each.tokens) for each in window.seconds]
    totals = _TOTALS.pack(sum(each[1] for each in seconds), sum(each[2] for each in seconds))
    return totals + b"".join(_SECOND.pack(*each) for each in seconds)


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(4, "little") + data
