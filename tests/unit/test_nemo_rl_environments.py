"""The sliding puzzle and the three tagged rewards, as NeMo RL's recipes name them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.config.datasets import sources
from nemo_rl_moe.config.interactions import interaction_of
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.config.rewards import rewards_of
from nemo_rl_moe.envs.sliding_puzzle import SlidingPuzzle
from nemo_rl_moe.rewards import tagged
from tests.support.rig import findings
from tests.support.scoring import scoring

GAME = "env.sliding_puzzle_game.cfg={game_config: {size: 4, shuffle_moves: 6}, max_moves: 9}"
# How the gap moves, in rows and columns, when a tile goes each way.
GAP_MOVES = {"up": (1, 0), "down": (-1, 0), "left": (0, 1), "right": (0, -1)}


def read_board(text):
    return tuple(tuple(line.split()) for line in text.strip().splitlines())


def shortest_solution(board):
    """Search the moves breadth first, on the text that the model sees."""
    size = len(board)
    goal = (*map(str, range(1, size * size)), "_")
    paths = {sum(board, ()): []}
    while goal not in paths:
        for tiles, path in list(paths.items()):
            row, column = divmod(gap := tiles.index("_"), size)
            for way, (down, across) in GAP_MOVES.items():
                if 0 <= row + down < size and 0 <= column + across < size:
                    moved, tile = list(tiles), gap + down * size + across
                    moved[gap], moved[tile] = moved[tile], "_"
                    place = f"slide {row + down + 1} {column + across + 1}"
                    paths.setdefault(tuple(moved), [*path, (way, place)])
    return paths[goal]


@given(st.integers(0, 10**5), st.booleans())
def test_every_board_is_unsolved_and_only_the_move_that_solves_it_is_rewarded(number, by_place):
    game, row = SlidingPuzzle(size=4, shuffle_moves=4), {"board": number}
    shown = game.reset(row)
    assert shown == SlidingPuzzle(size=4, shuffle_moves=4).reset(row)
    moves = shortest_solution(read_board(shown))
    assert 2 <= len(read_board(shown)) <= 4
    assert len(moves) in (1, 3, 5)
    turns = [f"<action>view</action>? No: <ACTION> {move[by_place]} </action>" for move in moves]
    outcomes = [game.step(turn)[1:] for turn in turns]
    assert outcomes == [(0, False)] * (len(moves) - 1) + [(1, True)]


def test_a_look_or_a_turn_without_a_command_is_free_and_an_impossible_move_is_not():
    game = SlidingPuzzle(max_moves=2)
    board = game.reset({"board": 1}).strip()
    for turn in ("<action>view</action>", "up", "<action>up", "</action>up<action>"):
        observation, *outcome = game.step(turn)
        assert (observation.endswith(board), outcome) == (True, [0, False])
    assert game.step("<action>slide 9 9</action>")[1:] == (0, False)
    assert game.step("<action>jump</action>")[1:] == (0, True)


def test_the_puzzle_takes_the_place_of_the_inherited_data_and_says_so():
    recipe = read_recipe("grpo-qwen3-30ba3b-4n8g", [GAME])
    for source in sources(recipe, "train") + sources(recipe, "validation"):
        assert (source.name, rewards_of(source)) == ("SlidingPuzzle", ())
        assert "prompt_file" not in source.config
        kwargs = interaction_of(source).environment_kwargs
        assert kwargs == {"size": 4, "shuffle_moves": 6, "max_moves": 9}
    assert recipe.settings["policy"]["generation"]["stop_strings"] == ["</action>"]
    assert findings("grpo-qwen3-30ba3b-4n8g", GAME) == []
    (warning,) = findings("grpo-qwen3-30ba3b-4n8g", GAME, level="warning")
    assert "takes the place of data.train" in warning.message


def test_a_recipe_with_an_environment_of_its_own_keeps_it():
    recipe = read_recipe("quickstart", [GAME, "data.train.environment=tests.support.agents:Digits"])
    assert [source.name for source in sources(recipe, "train")] == ["DigitReversal"]


PIECES = st.sampled_from(["<think>", "</think>", "\n", "<answer>", "</answer>", "7", " "])


@given(st.lists(PIECES, max_size=3), st.lists(PIECES, max_size=2), st.lists(PIECES, max_size=2))
def test_the_format_reward_agrees_with_a_regular_expression(reasoning, answer, after):
    text = "".join(["<think>", *reasoning, "</think>\n<answer>", *answer, "</answer>", *after])
    matches = re.match(r"(?s)<think>.*</think>\n<answer>.*</answer>$", text)
    is_single = len(re.findall("</?answer>", text)) == 2
    assert tagged.well_formed(text, "7") == bool(matches and is_single)


@pytest.mark.rotating
def test_math_multi_reward_sums_correctness_digits_and_format():
    stated = "data.default.env_name=math_multi_reward", "grpo.adv_estimator.name=gdpo"
    assert findings("quickstart", *stated) == []
    completions = {
        "<think>a</think>\n<answer> 72 </answer>": 3,
        "<think>a</think>\n<answer>71</answer>": 2,
        "<think>a</think> <answer>72</answer>": 2,
        "<think>a</think>\n<answer>72.0</answer>": 1,
        "It is 72.": 0,
    }
    with scoring(*stated) as (score, _):
        assert score([("72", text) for text in completions]) == list(completions.values())
