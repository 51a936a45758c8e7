"""A grader's digest keys cached verdicts and says which scores may be compared, so it changes only on purpose."""

import pytest

from evalplane.grading.jobs import JOBS_DIGEST
from evalplane.grading.packed.taskset import PackedTaskset, PackRecord
from evalplane.grading.registry import load_taskset

# As the first release recorded them in manifests and rewards. Never change these.
RELEASED = {
    "humaneval+": "d1b3aaa439914b317f73ea0a5a1082a63db6a7f14e0db602379ba11cfcdf3148",
    "mbpp+": "ab2a82501e96053805800b62f0c9e0e29c35200282982fe76627d7a8eb14635b",
    "starter": "71e9e68ec03968a911cc5d46758398a76da444a47308e84258f8a887c49c71e9",
    "livecodebench": "6dd1a1d8f02b04ca1c4d43abd85f7a1f5c2f5a9018b057e96d564dca31c44662",
    "livecodebench, tolerant": "23e459444c72b024557262ab4f45110741ec50259649a363200902e0e3c8c95d",
    "stdio": "d487437c450f717a9c5eab4123ee1de79b05b4260499f5c1ead1c58179861324",
    "harbor": "210648b155f28708973a7238b6500eb12d3131bde297de82c77f9dcb9c0def76",
    "rewards": "524b5f145aca55f6a0241c7c4814995ed22b743a682e03f7491b8e5171555055",
    "authored": "5fefef964811f113704c6a3cf59fd9039df2dacaafd907368217472f4986881d",
}
# Graders that are new, or whose verdicts have changed since.
# Change a digest here only together with its GRADER_VERSION.
CHANGED = {
    "humaneval+": "bc0f7d885d18df290ca9e3df2f86a73df450c7725db9146c8c3bad30f79312cf",
    "mbpp+": "133721337c5336bef26654bf911cc6eb21dc56eb5eb39737d5ed5e4db26840c7",
    "starter": "ccbc6f642b4ca275a77ec639a375080451a9683a39a6d15dd852aeb6b5c41ee4",
    "livecodebench": "7420d604ab715b00132b6d1716b33c923cbfaa04e4c8d31f7395f18f55076714",
    "livecodebench, tolerant": "9f6e6d952feb134bec8d5c3f325aeff3f922a6bf04ddd8729e5d0d81b3cad29e",
    "stdio": "c703d5299e6c1e3172495a884caad9e0859fd9e4276b4be72018070567543090",
    "cruxeval": "95666378aafefe23a5507e7d759ecc76d7851d62908320e9376328dd97f504a0",
    "harbor": "6e645c374a44ea61fbac0ca8ae61b5c33ad6a6f1d51c37e0fc4d041963cfb60d",
    "rewards": "1dc5bd2c750438b976dd9d3a12712f20c7b7de09645f412f420ccb5a252e51b1",
    "authored": "482a65c21e5496466467dd7c76122fad8924f1dd675d8cb7d6ba7cba0bb4d6cd",
    "swe-bench": "ad0c0bbd2e7884a2a7ec301d2645714cb2ebd973054a98f484440508c89bc192",
    "aider-polyglot": "8337f0b5d4713ea72afb9471019d084f446210969ebb0c357c3f345192016745",
    "multipl-e": "3d76797ff15d76ff4449ffb61bc0e9619952e2251cb812d68c7e1860b8473258",
}


def packed_digest():
    taskset = PackedTaskset(PackRecord(source="0" * 64))
    taskset.name = "sums.py"
    return taskset.grader_digest


def digest(grader):
    if grader == "rewards":
        return JOBS_DIGEST
    if grader == "authored":
        return packed_digest()
    name, _, tolerant = grader.partition(", ")
    return load_taskset(name, {"float_tolerance": 1e-6} if tolerant else {}).grader_digest


@pytest.mark.parametrize("grader", RELEASED | CHANGED)
def test_a_grader_has_its_pinned_digest(grader):
    assert digest(grader) == (RELEASED | CHANGED)[grader]


def test_rl_and_its_audit_have_their_pinned_digests():
    digests = [load_taskset("rl", options).grader_digest[:16] for options in ({}, {"evalplane.audit": {}})]
    assert digests == ["ba953aebe88b66cc", "bdd6e5a3dad587d7"]


def test_bigcodebench_has_its_pinned_digest():
    assert digest("bigcodebench") == "6c5a291c3b3b08a358d76512cdbec858c1900d5bef66167727243022a55e248c"
