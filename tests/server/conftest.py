from tests.support.servers import caller, random_server, real, server  # noqa: F401
