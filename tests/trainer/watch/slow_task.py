import time

from meshrun.trainer.tasks.pretrain import Pretrain


class SlowToRead(Pretrain):
    def example(self, row, draw):
        time.sleep(0.02)
        return super().example(row, draw)
