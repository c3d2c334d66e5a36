"""Variants of a checkpoint, for tests of several models behind one gateway."""

import shutil


def twin(model, folder):
    """Another model with the same tokenizer, as a fine-tune is."""
    return shutil.copytree(model, folder)


def with_another_tokenizer(model, folder):
    twin(model, folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((model / name).read_text().replace("<|bos|>", "<|start|>"))
    return folder


def without_a_template(model, folder):
    (twin(model, folder) / "chat_template.jinja").unlink()
    return folder
