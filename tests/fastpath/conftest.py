from tests.proxy.conftest import rig

__all__ = ["rig"]
