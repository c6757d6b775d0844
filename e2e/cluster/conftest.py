import pytest

from cluster.site import open_site


@pytest.fixture(scope="module")
def site():
    with open_site() as site:
        yield site


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (site := item.funcargs.get("site")):
        report.sections.append(("the nodes' logs", site.logs()))
    return report
