from unigraph.testing import ConformanceSuite


class TestConformance(ConformanceSuite):
    pass
