"""What Slurm's commands may inherit from the user's shell. They read many variables as options."""

import os
import re
from collections.abc import Iterable

# srun would take those of an enclosing allocation for the new job's. The exceptions say how to reach Slurm.
_OPTIONS = r"SLURM_(?!CONF|CLUSTERS$|JWT$|SACK_|HINT$)\w+|(SRUN|SQUEUE|SCANCEL|SINFO)_\w+"
_ALLOCATED_DEVICES = r"(CUDA|ROCR|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
_NEVER = "WAIT|ARRAY_INX|ERROR"
# The SBATCH_ variables that overrule an option, where that is not the option's own name.
_RIVALS = {
    r"-A": "ACCOUNT",
    r"-C": "CONSTRAINT",
    r"-p": "PARTITION",
    r"-q": "QOS",
    r"-t|--time": "TIMELIMIT",
    r"--mem(-per-.pu)?": r"MEM_PER_\w+",
    r"-G|--gres|--gpus.*": r"GRES|GPUS\w*",
    r"-c|--cpus-per-task": "CPUS_PER_GPU",
    r"--(no-)?requeue": "(NO_)?REQUEUE",
}


def client_environment(directives: Iterable[str] = ()) -> dict[str, str]:
    """A variable such as SBATCH_ACCOUNT stays as a default, but only where no directive says otherwise."""
    rivals = [_NEVER]
    for option in re.findall(r"^(--[\w-]+|-\w)", "\n".join(directives), re.MULTILINE):
        rivals.append(option.lstrip("-").upper().replace("-", "_"))
        rivals += [variables for options, variables in _RIVALS.items() if re.fullmatch(options, option)]
    dropped = [_OPTIONS, f"SBATCH_({'|'.join(rivals)})"]
    if "SLURM_JOB_ID" in os.environ:
        dropped.append(_ALLOCATED_DEVICES)
    return {name: value for name, value in os.environ.items() if not re.fullmatch("|".join(dropped), name)}
