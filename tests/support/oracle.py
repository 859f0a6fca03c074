"""The right answers, from transformers and PEFT."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel

# More threads only slow tiny models down, and take cores from the server.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


def auto_model_for(config: Any) -> Any:
    multimodal = hasattr(config, "vision_config")
    return (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )


def load_base(
    folder: Path, dtype: torch.dtype = torch.float32, model_class: Any = None, config: Any = None
) -> Any:
    """`model_class` may be one that has another head than the checkpoint, or none."""
    config = config or transformers.AutoConfig.from_pretrained(folder)
    model, report = (model_class or auto_model_for(config)).from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        # The default one passes over Gemma 2's cap on its scores.
        attn_implementation="eager" if config.model_type == "gemma2" else None,
        experts_implementation="eager",  # The grouped one needs aligned widths.
        output_loading_info=True,
    )
    if model_class:
        report["missing_keys"] -= {"score.weight", "score.bias"}
        report["unexpected_keys"] -= {"lm_head.weight", "language_model.lm_head.weight"}
    assert not any(report.values()), report
    return model


class Oracle:
    """One checkpoint and a folder of adapters, each on a base of its own."""

    def __init__(self, model: Path, adapter_dir: Path, dtype: torch.dtype = torch.float32) -> None:
        self._model, self._adapter_dir, self._dtype = model, adapter_dir, dtype
        self._models: dict[str, Any] = {}
        self._logprobs: dict[tuple[str, tuple[int, ...]], torch.Tensor] = {}

    def model(self, adapter: str = "") -> Any:
        if adapter not in self._models:
            model = load_base(self._model, self._dtype)
            if adapter:
                model = PeftModel.from_pretrained(model, self._adapter_dir / adapter)
            self._models[adapter] = model.eval()
        return self._models[adapter]

    def use(self, adapter: str, model: Any) -> None:
        """For an adapter that takes more than loading its folder onto the checkpoint."""
        self._models[adapter] = model.eval()

    def logprobs(self, tokens: Sequence[int], adapter: str = "") -> torch.Tensor:
        """[position, vocabulary]: row i is the distribution of the token after tokens[i]."""
        key = (adapter, tuple(tokens))
        if key not in self._logprobs:
            model = self.model(adapter)
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([key[1]]), use_cache=False).logits[0]
            self._logprobs[key] = logits.float().log_softmax(-1)
        return self._logprobs[key]

    def scores(self, tokens: Sequence[int], adapter: str = "") -> torch.Tensor:
        """The log-probability of each token after the first."""
        return self.logprobs(tokens, adapter)[range(len(tokens) - 1), list(tokens[1:])]
