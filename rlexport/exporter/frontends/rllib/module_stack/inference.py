"""The settings that an RLModule's weights show, where they were saved without its config."""

import re
from typing import Any

from rlexport.formats.spaces import Array

_ENCODER = r"(_?encoder(\.actor_encoder|\.encoder)?|pi_encoder)"


def infer_module_settings(tensors: dict[str, Array]) -> dict[str, Any]:
    def widths(part: str) -> list[int]:
        kernels = {
            int(found["index"]): len(array)
            for name, array in tensors.items()
            if (found := re.fullmatch(rf"{part}\.net\.mlp\.(?P<index>\d{{1,4}})\.weight", name))
            and array.ndim == 2
        }
        return [kernels[index] for index in sorted(kernels)]

    cells = [array.shape[-1] for name, array in tensors.items() if name.endswith(".lstm.weight_hh_l0")]
    found: dict[str, Any] = {
        "fcnet_hiddens": widths(rf"{_ENCODER}(\.tokenizer)?"),
        **dict.fromkeys(("head_fcnet_hiddens", "post_fcnet_hiddens"), widths("(pi|_pi_head|af)")[:-1]),
        "free_log_std": "pi.log_std" in tensors,
        "use_lstm": bool(cells),
    }
    if cells:
        found["lstm_cell_size"] = cells[0]
    return {f"model.{key}": value for key, value in found.items()}
