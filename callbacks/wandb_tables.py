from lightning import Callback

MAX_CHARACTERS = 2000


class WandbTables(Callback):
    pass
