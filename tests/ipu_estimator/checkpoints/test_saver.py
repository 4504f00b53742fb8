from pathlib import Path

import jax
import numpy as np
import pytest
from estimator_support import estimator, numbers, summing
from support import configure

import ipu_ops
from ipu_estimator import Saver, hooks, latest_checkpoint
from ipu_ops import VariableStore, errors, get_variable
from ipu_ops.state.store import current_store


def test_names_rotation_and_the_latest(tmp_path):
    path, step = tmp_path / "my modèle" / "net", get_variable("step", initializer=9)
    saver = Saver(max_to_keep=2)
    assert [saver.save(None, path, n) for n in (0, np.int64(1), step)] == [
        f"{path}-{n}" for n in (0, 1, 9)
    ]
    assert {file.name for file in path.parent.glob("*.index")} == {"net-1.index", "net-9.index"}
    assert saver.save(None, path) == str(path) == latest_checkpoint(path.parent)


def test_a_new_store_gets_the_variables_and_the_random_stream(tmp_path):
    draw = ipu_ops.function(lambda: jax.random.uniform(ipu_ops.next_rng_key()))
    get_variable("early", initializer=[1.0, 2.0])
    get_variable("late", initializer=3)
    first = draw()
    prefix = Saver().save(None, tmp_path / "net")
    second = draw()
    with VariableStore():
        early = get_variable("early", [2])
        Saver().restore(None, prefix)
        assert early.numpy().tolist() == [1, 2]
        assert get_variable("late", initializer=0).numpy() == 3
        assert draw() == second != first


def test_var_list_chooses_and_renames(tmp_path):
    a, b = get_variable("a", initializer=1.0), get_variable("b", initializer=2.0)
    prefix = Saver([a]).save(None, tmp_path / "net")
    a.assign(5.0)
    Saver({"a": b}).restore(None, prefix)
    assert (a.numpy(), b.numpy()) == (5, 1)


def test_a_failed_restore_changes_nothing(tmp_path):
    a, b = get_variable("a", initializer=1.0), get_variable("b", initializer=2.0)
    prefix = Saver().save(None, tmp_path / "net")
    a.assign(5.0)
    c = get_variable("c", [3])
    with pytest.raises(errors.NotFoundError, match="'c'"):
        Saver().restore(None, prefix)
    with pytest.raises(errors.InvalidArgumentError, match=r"'b'.*\(3,\)"):
        Saver({"a": a, "b": c}).restore(None, prefix)
    assert (a.numpy(), b.numpy()) == (5, 2)


@pytest.mark.parametrize(("replicas", "expected"), [(2, 1 + 2), (4, 4 * 1)])
def test_another_replica_count_takes_the_first_replicas_value(tmp_path, replicas, expected):
    configure(2)
    v = get_variable("v", initializer=1)
    ipu_ops.compile(lambda: v.assign_add(ipu_ops.replication_index()))
    prefix = Saver([v]).save(None, tmp_path / "net")
    ipu_ops.utils.reset_ipu_configuration()
    configure(replicas)
    with VariableStore():
        v = get_variable("v", initializer=0)
        Saver().restore(None, prefix)
        ipu_ops.compile(lambda: v.assign(ipu_ops.cross_replica_sum(v + 0)))
        assert v.numpy() == expected


def test_a_cast_that_changes_a_number_is_refused_and_changes_nothing(tmp_path):
    saved = [get_variable("whole", initializer=2.0), get_variable("part", initializer=2.5)]
    prefix = Saver(saved).save(None, tmp_path / "net")
    a, b = get_variable("a", initializer=0), get_variable("b", initializer=0)
    with pytest.raises(errors.InvalidArgumentError, match=r"2\.5"):
        Saver({"whole": a, "part": b}).restore(None, prefix)
    assert (a.numpy(), b.numpy()) == (0, 0)


@pytest.mark.parametrize("is_listed", [False, True])
def test_optional_optimizer_state_starts_afresh_if_it_was_not_saved(tmp_path, is_listed):
    w = get_variable("w", initializer=1.0, dtype="float16")
    prefix = Saver().save(None, tmp_path / "net")
    ipu_ops.compile(lambda: ipu_ops.optimizers.SGD(1e-4).minimize(w * 1))
    variables = current_store().variables
    (remainder,) = (v for name, v in variables.items() if name.endswith("remainder"))
    assert remainder.numpy() != 0
    Saver([w, remainder] if is_listed else None).restore(None, prefix)
    assert (w.numpy(), remainder.numpy()) == (1, 0)


def test_fewer_replicas_take_the_mean_of_floats(tmp_path):
    configure(4)
    v = get_variable("v", initializer=1.0)
    ipu_ops.compile(lambda: v.assign_add(ipu_ops.replication_index().astype("f4")))
    prefix = Saver().save(None, tmp_path / "net")
    ipu_ops.utils.reset_ipu_configuration()
    with VariableStore():
        v = get_variable("v", initializer=0.0)
        Saver().restore(None, prefix)
        assert ipu_ops.function(lambda: v + 0)() == 2.5


@pytest.mark.parametrize(("resumes", "kept"), [(False, [2, 3, 8, 9]), (True, [2, 3])])
def test_an_earlier_runs_checkpoints_rotate_only_after_a_restore(tmp_path, resumes, kept):
    get_variable("w", initializer=1.0)
    for step in (8, 9):
        Saver().save(None, tmp_path / "earlier" / "net", step)
    folder = (tmp_path / "earlier").rename(tmp_path / "run")
    if resumes:
        Saver().restore(None, latest_checkpoint(folder))
    for step in (1, 2, 3):
        Saver(max_to_keep=2).save(None, folder / "net", step)
    assert sorted(int(path.stem[-1]) for path in folder.glob("*.index")) == kept
    assert latest_checkpoint(folder) == str(folder / "net-3")


def test_checkpoints_pass_between_a_saver_and_an_estimator(tmp_path):
    class SaveAtEnd(hooks.SessionRunHook):
        def end(self, session):
            Saver().save(session, tmp_path / "own" / "net")

    model = estimator(summing, tmp_path).train(numbers(4), [SaveAtEnd()])
    results = model.evaluate(numbers(1), checkpoint_path=tmp_path / "own" / "net")
    assert (results["mean"], results["global_step"]) == (6, 4)
    Saver().restore(None, model.latest_checkpoint())
    assert get_variable("total", initializer=0.0).numpy() == 6


def test_mistakes(tmp_path):
    with pytest.raises(ValueError, match="no variables"):
        Saver().save(None, tmp_path / "net")
    get_variable("w", [1])
    with pytest.raises(ValueError, match="must end in a name"):
        Saver().save(None, f"{tmp_path}/")
    with pytest.raises(TypeError, match="global_step"):
        Saver().save(None, tmp_path / "net", 1.5)
    with pytest.raises(TypeError, match="var_list"):
        Saver(["w"])
    with pytest.raises(TypeError, match="var_list"):
        Saver(get_variable("scalar", []))
    with pytest.raises(ValueError, match="the file that lists"):
        Saver().save(None, tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="latest_checkpoint"):
        Saver().restore(None, latest_checkpoint(tmp_path))
    with pytest.raises(RuntimeError, match="device code"):
        ipu_ops.compile(lambda: Saver().save(None, tmp_path / "net"))
    assert list(Path(tmp_path).iterdir()) == []


def test_a_users_folders_are_never_taken_for_data(tmp_path):
    ipu_ops.get_variable("w", initializer=1.0)
    notes = tmp_path / "run-1" / ("0" * 32) / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.touch()
    with pytest.raises(ValueError, match="is a folder"):
        Saver().save(None, tmp_path / "run-1")
    Saver().save(None, tmp_path / "run", global_step=2)
    assert notes.exists()


def test_a_directory_stands_for_its_newest_checkpoint(tmp_path):
    w = ipu_ops.get_variable("w", initializer=1.0)
    for step in (1, 2):
        w.assign(step)
        Saver().save(None, tmp_path / "net", step)
    w.assign(0)
    Saver().restore(None, tmp_path)
    assert w.numpy() == 2
