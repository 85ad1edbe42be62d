from tests.places import where  # noqa: F401
