"""The engine on other CPU targets. The target is fixed at import, so each runs in a subprocess."""

import pytest

from fastrnn.codegen.target import TARGET
from tests import processes

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
BASELINE = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}


@pytest.mark.parametrize(
    ("tiles", "feature", "environment"),
    [("avx2", "avx2", AVX2), ("sse2", "sse2", BASELINE), ("neon", None, {"FASTRNN_TILES": "neon"})],
    ids=["avx2", "sse2", "neon-tiles"],
)
def test_the_engine_tests_pass_on_another_target(tiles, feature, environment):
    if feature and not TARGET.has(feature):
        pytest.skip(f"this CPU has no {feature}")
    script = f"""
        import sys, pytest
        from fastrnn.codegen.target import TILE
        assert TILE.name == {tiles!r}
        directory = {str(processes.ROOT / "tests" / "engine")!r}
        files = [f"{{directory}}/test_{{name}}.py" for name in ("primitives", "random_configurations", "known_faults")]
        sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "-k", "not schedule_changes", *files]))
    """
    assert " passed" in processes.run(script, OMP_WAIT_POLICY="passive", **environment)


def test_every_engine_kernel_compiles_for_aarch64():
    script = """
        import numpy as np
        from fastrnn.cells import LSTM
        from fastrnn.codegen.jit import native_function, python_entry_point
        from fastrnn.codegen.regions import get_region_kernel
        from fastrnn.codegen.target import Target
        from fastrnn.engine.cell_graphs import CellSignature, compile_cell
        from fastrnn.graph.pipeline import TapeFormat
        from fastrnn.graph.program import Region
        from fastrnn.kernels import dropout, thread_pool
        from fastrnn.kernels.gemm import blocking, copy, product, skinny
        from fastrnn.kernels.scan import chunk, commands, loop, weights

        arm, float32 = Target("aarch64-unknown-linux-gnu", "generic", "+neon"), np.dtype(np.float32)
        modules = blocking, chunk, commands, copy, dropout, loop, product, skinny, thread_pool, weights
        values = [value for module in modules for value in vars(module).values()]
        kernels = [value for value in values if isinstance(value, python_entry_point | native_function)]
        step = compile_cell(CellSignature(LSTM, ((3, 32), (8, 32), None, None, None), False, False, False))
        program = step.make_backward(TapeFormat(4, True), (True,), (True,), False)
        kernels += [get_region_kernel(command, float32) for command in program.step if isinstance(command, Region)]
        for kernel in kernels:
            sets_float_mode = "FPCR" in kernel.emit_assembly(float32, arm).upper()
            assert sets_float_mode or (isinstance(kernel, native_function) and "thread_pool" not in kernel.name)
        for dtype, lanes in (np.float32, ".4s"), (np.float64, ".2d"):
            lines = product.float_strip.emit_assembly(np.dtype(dtype), arm).splitlines()
            assert sum("fmla" in line and lanes in line for line in lines) > 200
        print(len(kernels))
    """
    assert int(processes.run(script, FASTRNN_TILES="neon")) > 20
