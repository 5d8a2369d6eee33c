"""Train with AT-VR, then evaluate. Run it again to resume, or under torchrun to share the work."""

import fastrobust as fr


def main(train_set, test_set, out="runs/script", epochs=3):
    model = fr.models.mlp()
    fr.train_atvr(
        model, train_set, threat=fr.Linf(0.1), lam=0.1, epochs=epochs, optimizer="adam", out=out
    )
    threats = {"linf": fr.Linf(0.1), "l2": fr.L2(1.5), "stadv": fr.StAdv(pixels=0.3)}
    return fr.evaluate(model, test_set, threats, limit=500, out=f"{out}/evaluation")


if __name__ == "__main__":
    print(main(fr.data.load("mnist"), fr.data.load("mnist", "test")))
