"""Runs the mutation fuzzer with fixed random seeds."""

from random import Random

from tests.grammar.syntax.fuzz import SEED_CORPUS, check_constraint, generate_mutant


def test_mutated_constraint_is_rejected_or_round_trips():
    results = [check_constraint(generate_mutant(Random(seed), SEED_CORPUS)) for seed in range(200)]
    assert 20 < sum(results) < 180
