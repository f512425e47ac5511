from harness import Policy


class PowersOfTwo(Policy):
    """Lanes that end at 8, 16, 32, 64... tokens."""

    def lane(self, request):
        return (request.length - 1).bit_length()
