import compileall
import gc
import os
import sys

# Idle OpenMP threads would spin on the cores that other tests need. It is read as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# With a cold cache, Inductor compiles a probe for each vector extension, and each imports torch.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

import pytest
import torch

from tests.support import cores

_TOO_BIG = "it packs 25 million elements many times, which is too slow on the stand-in"
NOT_ON_THE_STAND_IN = {
    "test_stats_of_many_blocks_are_the_same_every_time": _TOO_BIG,
    "test_pack_tells_host_time_from_device_time": _TOO_BIG,
    # test_kernel_counts.py counts the same launches there.
    "test_a_repeated_pack_is_one_kernel_and_no_copy": "CUDA's profiler needs a real driver",
}
FULL = (
    # Slow, and close to a case that `make test` runs.
    "tests/checkpoint/test_restarts.py::test_one_seeded_fault_of_each_kind",
    "tests/cli/test_bench.py::test_train_accumulates_and_compiles[whole]",
    "tests/cli/test_demo.py::test_the_demo_trains_and_the_ranks_agree[alone]",
    "tests/gpu/test_kernels.py::TestTriton::test_tiles_match_the_reference[8]",
    "tests/integrations/test_accelerate.py::test_with_the_compile_options",
    "tests/integrations/test_trainer.py::test_with_the_compile_option",
    "tests/training/test_api.py::test_twenty_random_plans_train_to_the_same_weights[optimizer",
    "tests/training/test_api.py::test_twenty_random_plans_train_to_the_same_weights[replicated",
    "tests/training/test_blame.py::test_a_rank_that_sleeps[8-",
    "tests/checkpoint/test_state.py::test_a_checkpoint_resumes_in_any_mode_and_world_and_in_"
    "plain_torch[optimizer",
    "tests/training/hooks/test_compile.py::test_checkpoints_around_and_inside_graphs",
    "tests/training/hooks/test_compile.py::test_each_way_to_compile[model]",
    "tests/training/test_delays.py::test_same_result_as_ddp[unused_on_one_rank",
    "tests/training/test_generated.py::test_same_result_as_ddp[4-",
    "tests/training/test_generated.py::test_on_simulated_streams",
    "tests/codecs/test_quantized_training.py::test_close_to_ddp_in_every_mode[streams-plain]",
    "tests/codecs/test_quantized_training.py::test_close_to_ddp_in_every_mode[streams-scaled",
    "tests/training/autotune/test_levels.py::test_feedback_and_join[{'shard_ranks'",
    "tests/training/autotune/test_levels.py::test_same_result_as_ddp[4-clipped_and_accumulated-options2",
    "tests/training/params/test_memory.py::test_memory_falls_with_the_world_size[4]",
    "tests/training/optim/test_owners.py::test_groups_edits_state_dicts_and_release[3]",
    "tests/training/test_real_models.py::test_resnet50",
    "tests/training/schedule/test_tables.py::test_on_three_ranks_and_simulated_streams[False",
    "tests/codecs/test_quantized_training.py::test_close_to_ddp_in_every_mode[int4-plain",
    "tests/codecs/test_quantized_training.py::test_close_to_ddp_in_every_mode[int4 with",
    "tests/integrations/test_meshes.py::test_a_distributed_model_brings_its_mesh[qwen]",
    "tests/integrations/test_meshes.py::test_a_distributed_model_brings_its_mesh[experts]",
    "tests/training/facades/test_four_bit.py::test_adapters_come_out_as_under_ddp[False-True]",
    "tests/training/facades/test_four_bit.py::test_adapters_come_out_as_under_ddp[True-False]",
    "tests/training/facades/test_training.py::test_replicas_of_shards_beside_tensor_parallelism",
    "tests/integrations/test_meshes.py::test_accelerate_passes_on_its_parallelism_config[{'tp_size'",
    "tests/integrations/test_meshes.py::test_a_distributed_model_brings_its_mesh[experts and",
    "tests/training/facades/test_training.py::test_a_model_is_compiled_whole",
    "tests/training/facades/test_training.py::test_every_wire_leaves_all_ranks",
    # The value cases are shared with the CPU. These compile a kernel per dtype.
    "tests/gpu/test_kernels.py::TestAten",
    "tests/gpu/test_kernels.py::TestTriton::test_random_layouts",
    "tests/gpu/test_kernels.py::TestTriton::test_casts_and_scales",
    "tests/gpu/test_kernels.py::TestTritonCodes::test_random_layouts[float16",
    "tests/gpu/test_kernels.py::TestTriton::test_plain_copies",
)
# These compare values, and take a third less time on one core. Tests of threads, deadlines and
# faults, and the loops of test_delays.py and test_generated.py, run on all cores at once.
ON_ONE_CORE = (
    "tests/integrations/",
    "tests/test_docs.py",
    "tests/checkpoint/test_state.py",
    "tests/codecs/test_quantized_training.py",
    "tests/codecs/test_residuals.py",
    "tests/codecs/test_toy.py",
    "tests/training/autotune/",
    "tests/training/facades/test_checkpoints.py",
    "tests/training/facades/test_four_bit.py",
    "tests/training/facades/test_training.py",
    "tests/training/grads/",
    "tests/training/hooks/test_compile.py",
    "tests/training/optim/test_foreign_optimizers.py",
    "tests/training/optim/test_owners.py",
    "tests/training/params/test_param_dtype.py",
    "tests/training/params/test_placements.py",
    "tests/training/schedule/test_data_dependence.py",
    "tests/training/schedule/test_model_buffers.py",
    "tests/training/test_api.py",
    "tests/training/test_errors.py",
    "tests/training/test_parity.py",
    "tests/training/test_scopes.py",
)


@pytest.fixture(autouse=True)
def _cores(request):
    before = cores.current()
    if request.node.nodeid.startswith(ON_ONE_CORE):
        cores.apply(cores.of_this_worker())
    yield
    cores.apply(before)


def pytest_configure(config):
    """Where Python is told to write no bytecode, each of a thousand ranks would compile anew."""
    if not hasattr(config, "workerinput"):
        listed = (each.partition("::")[0] for each in (*FULL, *ON_ONE_CORE))
        assert not [path for path in listed if not (config.rootpath / path).exists()]
        for folder in ("fusedcomm", "kernels", "tests"):
            compileall.compile_dir(config.rootpath / folder, quiet=2)


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    has_gpu = torch.cuda.is_available()
    for item in items:
        if item.nodeid.startswith(FULL):
            item.add_marker(pytest.mark.full)
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif "standin" in sys.modules and item.name in NOT_ON_THE_STAND_IN:
            item.add_marker(pytest.mark.skip(reason=NOT_ON_THE_STAND_IN[item.name]))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that stay, and every collection would walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
