from models.attention import FullAttention


class Tempered(FullAttention):
    def attend(self, q, k, v, patch_grid):
        return super().attend(q / 2, k, v, patch_grid)
