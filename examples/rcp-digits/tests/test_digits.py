from rcp.testing import check_plugin


def test_it_keeps_the_contracts():
    check_plugin("rcp-digits")
