"""A mock of the bench's Cube provider, whose sandboxes are those that its block names."""

from types import SimpleNamespace

from . import EnvironmentProvider, SandboxStatus


class CubesandboxProvider(EnvironmentProvider):
    def __init__(self, ids):
        self.ids = ids

    def create_all(self, *, templates):
        metrics = SimpleNamespace(status=SandboxStatus.READY)
        return {
            i: SimpleNamespace(id=id, index=i, creation_metrics=metrics) for i, id in enumerate(self.ids, 1)
        }

    def pause(self, inst):
        print("cube paused", inst.id)

    def resume(self, inst):
        print("cube resumed", inst.id)

    def snapshot_sizes(self, inst):
        return None

    def prepare_env(self):
        pass

    def cleanup_all(self):
        pass


def build_provider(config, raw_config):
    return CubesandboxProvider(raw_config["cubesandbox"]["ids"])
