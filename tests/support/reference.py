"""The answers that prefixgate must give: `transformers`, greedy, in float32."""


class Reference:
    def __init__(self, model_id_or_folder):
        import torch
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(
            str(model_id_or_folder), dtype=torch.float32
        )

    def generate(self, token_ids, max_tokens) -> tuple[list[int], list[float]]:
        """Returns `max_tokens` token ids and their log-probabilities. EOS does not stop it."""
        import torch

        generated, logprobs = [], []
        pending, cache = list(token_ids), None
        with torch.inference_mode():
            for _ in range(max_tokens):
                # The cache goes by position: its keyword differs between versions of transformers.
                output = self.model(
                    torch.tensor([pending]), None, None, cache, use_cache=True, logits_to_keep=1
                )
                logprob, token_id = output.logits[0, -1].log_softmax(-1).max(-1)
                generated.append(int(token_id))
                logprobs.append(float(logprob))
                pending, cache = [int(token_id)], output.past_key_values
        return generated, logprobs
