from harness.evaluation import context
from harness.reporting.leaderboard.entries import collect_entries
from harness.reporting.results import load_results


def test_a_small_run_renders_the_same_gallery_without_attacking_again(project, monkeypatch):
    def run_with_gallery(out):
        row_counts = []

        def run_fgsm(target, inputs, eps, *, norm):
            row_counts.append(len(inputs))
            return (inputs + eps * target.evaluate(inputs).gradient.sign()).clamp(0, 1)

        datasets = [{"use": "arrays", "path": "data.npz", "pictures": True}]
        project.run(datasets=datasets, attacks=[{"use": run_fgsm, "eps": [0.02, 0.1]}], out=out)
        [entry] = collect_entries(load_results([project.directory / out]).runs)
        return sum(row_counts), sorted(map(str, entry.read_gallery()))

    row_count, images = run_with_gallery("cached")
    monkeypatch.setattr(context, "_MAX_CACHED_ROWS", 0)
    assert images and row_count == 2 * 36
    assert run_with_gallery("uncached") == (row_count + 4, images)
