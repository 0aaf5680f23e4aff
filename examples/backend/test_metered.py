import unigraph as ug
from unigraph.testing import ConformanceSuite


class TestMetered(ConformanceSuite):
    backends = ("metered",)

    def test_it_counts(self, backend):
        before = backend.requested_bytes
        ug.zeros(10, "float32")
        assert backend.requested_bytes == before + 40
