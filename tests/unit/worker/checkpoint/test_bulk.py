from gpuq_sdk.snapshot.tree import FileStat, Tree
from gpuq_worker.checkpoint.capture.bulk import MIN_BYTES, Bulk


def version(number, size=1):
    return FileStat(0o100644, size, number, number, 1)


def test_once_a_first_model_proves_to_be_a_save_all_that_changes_with_it_is_shown():
    bulk = Bulk(lambda path: None)
    files = {b"model.pt": version(1, MIN_BYTES), b"step.json": version(1), b"data.bin": version(1)}
    assert bulk.add_burst({}, files, is_shard=False) and not bulk.hide(Tree(files)).nodes
    for path in (b"model.pt", b"step.json"):  # The second is written a poll later.
        aside, files = bulk.files, files | {path: version(2, files[path].size)}
        bulk.hide(Tree(files))
        bulk.release_rewritten(aside)
    assert bulk.hide(Tree(files)).nodes.keys() == {b"model.pt", b"step.json"}
