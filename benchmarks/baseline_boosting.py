"""LightGBM or CatBoost at its defaults on raw columns: LIBRARY TRAIN.csv TEST.csv SCORES.csv."""

import sys

import pandas as pd

library, train_file, test_file, output = sys.argv[1:]
train = pd.read_csv(train_file, skipinitialspace=True, low_memory=False)
x, y = train.drop(columns="label"), train["label"]
text_columns = [name for name in x if not pd.api.types.is_numeric_dtype(x[name])]
category_dtypes = {name: pd.CategoricalDtype(x[name].fillna("").unique()) for name in text_columns}


def prepare_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return the training columns of `table`, with text in the dtype that the library needs."""
    table = table[x.columns].copy()
    table[text_columns] = table[text_columns].fillna("").astype(str)
    return table.astype(category_dtypes) if library == "lightgbm" else table


if library == "lightgbm":
    from lightgbm import LGBMClassifier

    model = LGBMClassifier(verbose=-1).fit(prepare_table(x), y)
else:
    from catboost import CatBoostClassifier

    model = CatBoostClassifier(verbose=0, cat_features=text_columns).fit(prepare_table(x), y)
print("fitted")
test = pd.read_csv(test_file, skipinitialspace=True, dtype=dict.fromkeys(text_columns, str))
pd.DataFrame({"score": model.predict_proba(prepare_table(test))[:, 1]}).to_csv(output, index=False)
