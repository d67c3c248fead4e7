"""A data job for the tests and the benchmarks: a generated CSV of orders, and cells that use it."""

import numpy
import polars

BYTES_A_ROW = 54
CELLS = [
    "import duckdb, pandas, polars\nfrom sklearn.ensemble import RandomForestRegressor\n"
    "from sklearn.linear_model import Ridge\nfrom sklearn.model_selection import cross_val_score",
    "orders = pandas.read_csv(CSV, parse_dates=['day'])\nprint(len(orders))",
    "orders['total'] = orders.quantity * orders.price\n"
    "by_month = orders.groupby([orders.day.dt.month, 'region']).total.agg(['sum', 'median'])\n"
    "print(by_month.shape)",
    "frame = polars.read_csv(CSV)\nprint(frame.height)",
    "customers = frame.group_by('customer').agg(polars.col('price').mean().alias('usual'))\n"
    "joined = frame.join(customers, on='customer').sort('usual')\nprint(joined.width)",
    "sample = orders.sample(frac=0.03, random_state=0)\n"
    "inputs = ['quantity', 'price', 'discount']\n"
    "forest = RandomForestRegressor(20, max_depth=8, n_jobs=2, random_state=0)\n"
    "print(forest.fit(sample[inputs], sample.total).score(sample[inputs], sample.total) > 0.9)",
    # Unlike the forest, this uses worker processes, and maps its input into them.
    "scores = cross_val_score(Ridge(), orders[inputs].to_numpy(), orders.total, cv=4, n_jobs=2)\n"
    "print(scores.min() > 0.7)",
]


def write_orders(path, megabytes):
    """Gives the number of rows."""
    rows = megabytes * 1_000_000 // BYTES_A_ROW
    random = numpy.random.default_rng(0)
    polars.DataFrame(
        {
            "id": numpy.arange(rows) + 10_000_000,
            "day": numpy.datetime64("2026-01-01") + random.integers(0, 365, rows),
            "customer": numpy.char.add("customer-", random.integers(0, 50_000, rows).astype(str)),
            "region": random.choice(["north", "south", "east", "west"], rows),
            "quantity": random.integers(1, 20, rows),
            "price": random.uniform(1, 500, rows).round(2),
            "discount": random.uniform(0, 0.3, rows).round(2),
        }
    ).write_csv(path)
    return rows
