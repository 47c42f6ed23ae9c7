"""Replicas whose tensors have equal names have equal bits, and a donor offers only what is untouched."""

import json

from support.training import SCRIPTS

ALIKE = [
    *("plain", "fused", "views", "zeroed", "unused", "reads", "two optimizers", "stock hook"),
    *("accumulated", "clipped", "scaled", "scaled clipped", "hsdp", "hsdp accumulated clipped"),
]
APART = [
    *(
        "data write",
        "no_grad write",
        "numpy view",
        "pointer",
        "other memory",
        "swapped weights",
        "collective",
    ),
    *("moment write", "other moment", "step count", "own rate", "homemade", "optimizer hook", "closure"),
    *("gradient noise", "views gradient noise", "other gradient", "second backward", "clipped other limit"),
    *("local sgd", "past the wrapper", "own hook", "unused stale", "zero redundancy", "in backward"),
    *("hsdp shard in the loss", "hsdp accumulated dropped"),
]
IS_INTACT = {
    **dict.fromkeys(("plain", "hsdp", "averaged and back"), True),
    **dict.fromkeys(("stepped", "inside the optimizer", "averaged", "collective", "zeroed", "views"), False),
}


def test_whatever_parts_two_replicas_parts_their_names(launch, tmp_path):
    cases = (json.dumps(ALIKE + APART), json.dumps(list(IS_INTACT)))
    flags = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    job = launch("torchrun", *flags, SCRIPTS / "lineage.py", tmp_path, *cases)
    assert job.wait() == 0, job.stderr
    first, second = (json.loads((tmp_path / f"found{rank}.json").read_text()) for rank in range(2))

    pairs = {case: (first["trained"][case], second["trained"][case]) for case in ALIKE + APART}
    named_alike = [
        case for case, (one, other) in pairs.items() if one["names"] and one["names"] == other["names"]
    ]
    assert named_alike == ALIKE
    equal = [case for case, (one, other) in pairs.items() if one["bits"] == other["bits"]]
    assert equal == ALIKE
    assert first["donors"] == second["donors"] == IS_INTACT
    assert first["is_freed"]
