"""The base class of algorithms whose loss is a mean over tokens, which a user's may replace."""

from collections.abc import Collection

from etude.algorithms.base import Algorithm, Weighting
from etude.algorithms.losses import LossInputs, LossOutputs, check_users_loss, users_loss
from etude.config.components import AlgorithmSettings
from etude.config.compose import VersionLine, blamed_on


class TokenLossSettings(AlgorithmSettings):
    loss: str | None = None
    weighting: Weighting = "token"


class TokenLossAlgorithm(Algorithm):
    settings: TokenLossSettings

    @property
    def weighting(self) -> Weighting:
        return self.settings.weighting

    @property
    def functions(self) -> dict[str, str]:
        return {"loss": self.settings.loss} if self.settings.loss else {}

    def check(self, line: VersionLine, templates: Collection[str], tasks: int) -> None:
        super().check(line, templates, tasks)
        if self.settings.loss:
            with blamed_on(line, "algorithm", "loss"):
                check_users_loss(self.settings.loss, self.root)

    def or_users_loss(self, inputs: LossInputs, usual: LossOutputs) -> LossOutputs:
        """The user's loss if the settings name one, with the usual metrics beside its own."""
        if not self.settings.loss:
            return usual
        own = users_loss(self.settings.loss, self.root, inputs)
        return LossOutputs(own.loss, own.metrics | usual.metrics)
