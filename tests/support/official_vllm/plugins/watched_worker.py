"""vLLM's CPU worker, which also notes batches in flight, and whose sleep destroys what it drops."""

from vllm.v1.worker.cpu_worker import CPUWorker
from vllm_stand_ins import FOLDER


class Worker(CPUWorker):
    in_flight = 0

    def execute_model(self, scheduler_output):
        if self.in_flight:
            (FOLDER / "overlapped").touch()
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output):
        output = super().sample_tokens(grammar_output)
        get_output = output.get_output

        def read():
            self.in_flight -= 1
            return get_output()

        self.in_flight += 1
        output.get_output = read
        return output

    def sleep(self, level=1):
        assert not self.in_flight, "put to sleep with a batch in flight"
        for cache in self.model_runner.kv_caches:
            cache.fill_(7)
        for parameter in self.model_runner.get_model().parameters() if level == 2 else ():
            parameter.data.fill_(7)

    def start_weight_update(self):
        assert not self.in_flight, "given weights with a batch in flight"
        super().start_weight_update()
