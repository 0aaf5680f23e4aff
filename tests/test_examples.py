from processes import EXAMPLES, output
from unigraph.testing import BackendTests


class TestSolver(BackendTests):
    def test_all_backends_give_the_same_bits(self, backend, tmp_path):
        solver, dot = EXAMPLES / "solver.py", tmp_path / "solver.dot"
        result = output(solver, "--dot", dot, UNIGRAPH_BACKEND=backend.name)
        assert result == output(solver, UNIGRAPH_BACKEND="cpu")
        assert dot.read_text().count("->") == 6
