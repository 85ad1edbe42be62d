"""The stages for GPUs, in order. A pass that needs hardware which the target lacks leaves the program as it is."""

from . import distribute, memory, normalize, schedule, select, thread

STAGES = [normalize.STAGE, select.STAGE, schedule.STAGE, distribute.STAGE, memory.STAGE, thread.STAGE]
GPU = [each for stage in STAGES for each in stage.passes]

#: The passes that only make a kernel faster, by name. The option `tile.disable_passes` switches any of them off.
OPTIONAL = [each.name for each in GPU if each.optional]
#: The passes that define the result of a program whose threads, as it was traced, would race or leave work undone.
#: After one of them it may compute something else than it seemed to.
RACE_RESOLVING = ["rejoin_threads", "settle_threads", "settle_updates", "separate_copies"]
#: The passes up to the last of those: the least that must run before the simulator can give the program's result.
UNTIL_RACES_RESOLVED = GPU[: [each.name for each in GPU].index(RACE_RESOLVING[-1]) + 1]
