from prefixgate_cli.common.table_layout import table_lines

WORKER = "prefixgate-worker-small-7d9f8b6c5d-x2k4q"
PROBLEM = "it did not answer within five seconds, and is tried again"


def test_a_table_that_fits_has_one_line_for_each_row():
    rows = [["acme", "1,200"], ["東京", "-"]]
    assert table_lines(["tenant", "prompt tokens"], rows, 80) == [
        "tenant  prompt tokens",
        "──────  ─────────────",
        "acme            1,200",
        "東京                -",
    ]


def test_headings_wrap_before_cells_do():
    assert table_lines(["cause", "prompt tokens"], [[PROBLEM, "1,200"]], 65) == [
        "cause                                                      prompt",
        "                                                           tokens",
        "─────────────────────────────────────────────────────────  ──────",
        "it did not answer within five seconds, and is tried again   1,200",
    ]


def test_only_prose_wraps():
    rows = [[WORKER, "96 / 4,096", PROBLEM]]
    assert table_lines(["worker", "blocks", "state"], rows, 80) == [
        "worker                                        blocks  state",
        "────────────────────────────────────────  ──────────  ──────────────────────────",
        "prefixgate-worker-small-7d9f8b6c5d-x2k4q  96 / 4,096  it did not answer within",
        "                                                      five seconds, and is tried",
        "                                                      again",
    ]


def test_a_table_that_cannot_fit_lists_the_fields_of_each_row():
    header = ["worker", "address", "since", "load", "state"]
    rows = [[WORKER, "10.244.113.207:50052", "2026-03-01 07:00", "-", PROBLEM]]
    assert table_lines(header, rows, 80) == [
        f"worker: {WORKER}",
        "  address: 10.244.113.207:50052   since: 2026-03-01 07:00",
        f"  state: {PROBLEM}",
    ]


def test_a_word_that_is_wider_than_the_terminal_stays_whole():
    assert table_lines(["id"], [[WORKER]], 20) == [f"id: {WORKER}"]


def test_a_table_without_rows_keeps_its_headings():
    assert table_lines(["tenant", "keys"], [], 8) == ["tenant  keys", "──────  ────"]
