"""How `make test` deals the tests out to its workers."""

from xdist.scheduler import LoadFileScheduling

# Their files share a collector or a browser, which each worker would otherwise start for itself.
TOGETHER = ("tests/console/", "tests/collector/access/")
# xdist starts with the files that have the most tests, and so would end on these with a core idle.
FIRST = ("tests/console/", "tests/chaos/", "tests/e2e/", "tests/tensors/test_triton.py")


class Scheduler(LoadFileScheduling):
    def _split_scope(self, nodeid):
        path = super()._split_scope(nodeid)
        return next(filter(path.startswith, TOGETHER), path)

    def _assign_work_unit(self, node):
        if scope := next((each for each in self.workqueue if each.startswith(FIRST)), None):
            self.workqueue.move_to_end(scope, last=False)
        super()._assign_work_unit(node)
