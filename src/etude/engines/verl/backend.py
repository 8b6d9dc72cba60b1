"""verl as a trainer back end."""

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from etude.algorithms.registry import algorithm_of
from etude.config.compose import ResolvedConfig, blamed_on
from etude.config.plans import TrainPlan
from etude.config.references import passed
from etude.config.settings import ModelSettings, RunnerSettings
from etude.engines.base import Requirements, Trainer, TrainerBackend
from etude.engines.hub import model_folder
from etude.engines.machine import first_gpu, interpreter, package_folder, visible_gpus
from etude.engines.verl.job import VerlJob, VerlSettings
from etude.engines.verl.memory import rank_memory
from etude.schema.errors import NotEnoughHardware, Unsupported

_HINT = "Lower trainer.devices, or set model.device to `cpu` for a dry run."


class VerlBackend(TrainerBackend):
    """Trains on verl's FSDP2 engine, in one process for each device."""

    settings: VerlSettings
    is_distributed = True

    def open(self, plan: TrainPlan, checkpoint: Path) -> AbstractContextManager[Trainer]:
        from etude.engines.verl.ray_ranks import open_verl_on_ray
        from etude.engines.verl.trainer import open_verl

        job = self._job(plan, checkpoint)
        if self.runs_on_ray(plan.runners):
            return open_verl_on_ray(job, self.root, plan.runners)
        return open_verl(job, self.root)

    def can_stay(self, model: ModelSettings) -> bool:
        return True

    def reload(self, trainer: Trainer, plan: TrainPlan, checkpoint: Path) -> bool:
        from etude.engines.verl.trainer import VerlTrainer

        assert isinstance(trainer, VerlTrainer)
        trainer.load(self._job(plan, checkpoint))
        return True

    def _job(self, plan: TrainPlan, checkpoint: Path) -> VerlJob:
        return VerlJob(
            model=plan.model,
            algorithm=plan.algorithm,
            trainer=self.settings,
            train=plan.train,
            base=model_folder(plan.model, self.root).resolve(),
            checkpoint=checkpoint.resolve(),
            root=self.root.resolve(),
            overrides=plan.verl_engine,
        )

    def check(self, scope: ResolvedConfig) -> None:
        with blamed_on(scope, "model", "quantization"):
            if scope.settings.model.quantization:
                raise Unsupported(
                    "verl cannot shard quantized weights. Remove model.quantization, or use "
                    "`trainer: embedded`."
                )
        with blamed_on(scope, "algorithm"):
            if passed(algorithm_of(scope.settings.algorithm).functions.get("loss", "")) is not None:
                raise Unsupported("verl's processes import a loss by name. Write file.py:name.")

    def check_machine(self, scope: ResolvedConfig) -> None:
        with blamed_on(scope, "trainer", "python"):
            package_folder("verl", interpreter("verl", self.settings.python, self.root))
        device, wanted = scope.settings.model.device, self.settings.devices or 1
        is_here = device != "cpu" and not self.runs_on_ray(scope.settings.runners)
        gpus = visible_gpus() if is_here else []
        with blamed_on(scope, "trainer", "devices"):
            if gpus and wanted > (free := len(gpus[first_gpu(device) :])):
                message = f"verl needs {wanted} GPUs, but {free} are visible. {_HINT}"
                raise NotEnoughHardware(message)

    def requirements(self, runners: RunnerSettings) -> Requirements:
        python, devices = self.settings.python, self.settings.devices
        return Requirements(
            "verl", partial(rank_memory, self.settings), "verl", python, devices, _HINT
        )

    def check_torch(self, model: ModelSettings, cuda: str | None, gpus: int) -> None:
        if model.device == "auto" and not gpus and visible_gpus():
            raise NotEnoughHardware(
                "this machine has a GPU that verl's torch cannot use. Install a CUDA build of "
                "torch that suits the driver, or set model.device to `cpu` for a dry run."
            )
