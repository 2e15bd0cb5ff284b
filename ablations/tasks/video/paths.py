"""Where a camera flies. A place is its row and column, from 0 to `room`, in steps of the camera."""

import numpy as np

Place = list[int]


def towards(goal: Place, place: Place, speed: int) -> Place:
    way = [to - at for at, to in zip(place, goal, strict=True)]
    share = speed / max(*map(abs, way), speed)
    return [at + round(share * length) for at, length in zip(place, way, strict=True)]


def distance(first: Place, second: Place) -> int:
    return max(abs(one - other) for one, other in zip(first, second, strict=True))


def wander(random: np.random.Generator, frames: int, context: int, room: int, fastest: int) -> np.ndarray:
    """A path [F,2] within 0 to `room`, from goal to goal at a changing speed.

    Once the given frames are over, the first goal and most later ones are places that they showed.
    """
    places = random.integers(room + 1, size=(frames + 1, 2)).tolist()
    speeds = random.integers((fastest + 1) // 2, fastest + 1, size=frames).tolist()
    returning, earlier = random.random(frames) < 0.7, random.integers((context + 1) // 2, size=frames)
    path, goal = [places[-1]], places[0]
    for frame in range(1, frames):
        if frame == context or path[-1] == goal:
            back = frame == context or (frame > context and returning[frame])
            goal = path[earlier[frame]] if back else places[frame]
        path.append(towards(goal, path[-1], speeds[frame]))
    return np.array(path, np.int64)


def stay_away(
    random: np.random.Generator, frames: int, context: int, room: int, fastest: int, view: int
) -> np.ndarray:
    """A path [F,2] that leaves its home in a random given frame, and returns only once those are over.

    It ends the given frames near home, and from there flies back the way it first came.
    """
    slowest = (fastest + 1) // 2

    def anywhere() -> Place:
        return random.integers(room + 1, size=2).tolist()

    def fly(start: Place, goals: list[Place], length: int, absent: bool = False) -> list[Place]:
        path, goal = [start], goals.pop(0)
        while len(path) <= length:
            away = distance(path[-1], home)
            late = absent and away - slowest * (length - len(path)) > view + fastest
            place = towards(home if late else goal, path[-1], int(random.integers(slowest, fastest + 1)))
            blocked = absent and distance(place, home) < min(view, away)
            if not blocked:
                path.append(place)
            if blocked or place == goal:
                goal = goals.pop(0) if goals else anywhere()
        return path

    home, leaving = anywhere(), int(random.integers(context))
    before = fly(home, [anywhere()], leaving)
    path = before[::-1] + fly(home, [anywhere()], context - 1 - leaving, absent=True)[1:]
    return np.array(path + fly(path[-1], before[::view], frames - context)[1:], np.int64)
