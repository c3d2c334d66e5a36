"""The answers that prefixgate must give: `transformers`, with eager attention, in float32."""


class Reference:
    def __init__(self, model_id_or_folder):
        import torch
        import transformers as t

        config = t.AutoConfig.from_pretrained(str(model_id_or_folder))
        if config.model_type == "gemma3n":  # Its vision tower needs timm.
            config = config.text_config
        is_multimodal = type(config) in t.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = t.AutoModelForImageTextToText if is_multimodal else t.AutoModelForCausalLM
        self.model = kind.from_pretrained(
            str(model_id_or_folder), config=config, dtype=torch.float32, attn_implementation="eager"
        )

    def generate(self, token_ids, max_tokens) -> tuple[list[int], list[float]]:
        """Returns `max_tokens` greedy tokens and their log-probabilities, even past EOS."""
        import torch

        generated, logprobs = [], []
        pending, cache = list(token_ids), None
        with torch.inference_mode():
            for _ in range(max_tokens):
                output = self.model(
                    torch.tensor([pending]), cache=cache, use_cache=True, logits_to_keep=1
                )
                logprob, token_id = output.logits[0, -1].log_softmax(-1).max(-1)
                generated.append(int(token_id))
                logprobs.append(float(logprob))
                pending, cache = [int(token_id)], output.cache
        return generated, logprobs

    def logprobs(self, token_ids):
        """Of the token after each, [tokens, vocabulary], from one pass without any cache."""
        import torch

        with torch.inference_mode():
            output = self.model(input_ids=torch.tensor([token_ids]), use_cache=False)
            return output.logits[0].log_softmax(-1)
