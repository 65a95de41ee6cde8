from rnnlm.backend.plain import Backend


class CpuBackend(Backend):
    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        super().__init__("float32" if precision == "auto" else precision)
