def pytest_addoption(parser):
    parser.addoption("--rewrite-scenarios", action="store_true", help="accept the present transcripts")
