"""What lets an unmodified vLLM run on any CPU, with no compiler. It runs in vLLM's environment."""


def register():
    """vLLM's entry point for a platform plug-in."""
    return f"{__name__}.platform.PlainTorchPlatform"
