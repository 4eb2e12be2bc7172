"""Tune a kernel on scikit-learn's diabetes data (Efron et al., 2004) in its raw units, test it, and plot the result."""

import time

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import kernax as kx

data = load_diabetes(scaled=False)
X, X_test, y, y_test = train_test_split(data.data, data.target, random_state=0)

# One lengthscale per column. No value here needs to be near the right one.
model = kx.Ridge(1.0 * kx.Matern(lengthscale=np.ones(X.shape[1])), mean="constant")
started = time.perf_counter()
result = kx.tune(model, X, y)
print(f"Tuned on {len(X)} patients in {time.perf_counter() - started:.1f} s, compilation included. {result.message}")
print(f"Kernel: {result.model.kernel}")
print(f"Noise standard deviation: {np.sqrt(result.model.lam):.1f}")

fit = result.model.fit(X, y)
predicted = fit.predict(X_test)
margin = 1.96 * np.sqrt(fit.variance(X_test, noise=True))
print(f"Test RMSE: {np.sqrt(np.mean((predicted - y_test) ** 2)):.1f}")
print(f"Test RMSE of predicting the mean: {np.sqrt(np.mean((y.mean() - y_test) ** 2)):.1f}")
print(f"95% intervals cover {np.mean(np.abs(predicted - y_test) < margin):.0%} of {len(X_test)} test patients")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
order = np.argsort(predicted)
left.fill_between(predicted[order], (predicted - margin)[order], (predicted + margin)[order], alpha=0.2)
left.plot(predicted[order], predicted[order])
left.plot(predicted, y_test, "k.")
left.set(xlabel="Predicted progression", ylabel="Observed progression", title="Test patients, with 95% intervals")
right.barh(data.feature_names, X.std(axis=0) / result.model.kernel.factors[1].lengthscale)
right.set(xlabel="Standard deviation / lengthscale", title="How much each column matters")
figure.savefig("quickstart.png", dpi=120)
print("Wrote quickstart.png")
