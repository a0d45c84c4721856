"""The options of `rlexport compare` and `compare`."""

import os
import sys
from dataclasses import dataclass

from rlexport.errors import Error, brief
from rlexport.options import Options, option
from rlexport.storage.paths import StrPath
from rlexport.workflows.evaluation.options import EvaluationOptions
from rlexport.workflows.outputs import output_file


@dataclass(frozen=True)
class CompareOptions(Options):
    """What to compare two artifacts on, and what the new one must reach."""

    on: StrPath | None = option(None, "Replay this recording of `serve --record` with both.", "DIR")
    model: str | None = option(
        None, "Whose steps to replay, where the recording has several models'.", "NAME[/VERSION]"
    )
    tolerance: float = option(1e-4, "Continuous actions are equal if no number differs by more.", "X", low=0)
    min_agreement: float | None = option(
        None, "Fail if a policy has a smaller share of equal actions.", "SHARE", low=0, high=1
    )
    max_drop: float | None = option(
        None,
        "Fail unless the 95% interval of NEW's return minus OLD's rules out a larger drop.",
        "RETURN",
        low=0,
    )
    html: StrPath | None = option(None, "Write a report with plots to this file.", "FILE")
    evaluation: EvaluationOptions = EvaluationOptions()

    def __post_init__(self) -> None:
        super().__post_init__()
        played = self.evaluation
        for name in ("tolerance", "min_agreement", "max_drop"):
            if (value := getattr(self, name)) is not None:
                if value > sys.float_info.max:
                    raise Error("bad-argument", f"{name} must be finite, not {brief(value)}.")
                self.set(**{name: float(value)})
        if not isinstance(self.on, str | os.PathLike | None):
            raise Error("bad-argument", f"on must be a recording's path or URL, not {brief(self.on)}.")
        if not isinstance(self.model, str | None):
            raise Error("bad-argument", f"model must be a name, not {brief(self.model)}.")
        if self.model is not None and self.on is None:
            raise Error("bad-argument", "--model chooses among a recording's steps: give --on DIR.")
        if played.env is None and (played.policy is not None or played.agents or played.python is not None):
            raise Error(
                "bad-argument", "--policy, --agent and --python are for playing episodes: give --env."
            )
        if self.min_agreement is not None and self.on is None and played.env is None:
            raise Error("bad-argument", "--min-agreement needs steps to compare: give --on DIR or --env ENV.")
        if self.max_drop is not None and (played.env is None or played.episodes < 2):
            raise Error(
                "bad-argument",
                "--max-drop needs an interval of the returns: give --env ENV, and 2 or more --episodes.",
            )
        if self.html is not None:
            self.set(html=output_file(self.html, "--html", (".html", ".htm")))

    @property
    def has_threshold(self) -> bool:
        return self.min_agreement is not None or self.max_drop is not None
