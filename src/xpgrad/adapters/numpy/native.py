def get_num_threads() -> int:
    return 1


def set_num_threads(count: int) -> None:
    pass
