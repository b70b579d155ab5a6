"""Schema inference from the values and the column options."""

import pytest
from support.fitting import resolve_table
from support.synthetic import make_customers

from fmchurn.exceptions import InputError, ParameterError
from fmchurn.io.files import resolve_input_files
from fmchurn.io.readers import InMemoryTable
from fmchurn.io.table import TableOptions
from fmchurn.preprocessing.schema import ColumnOptions, infer_schema

CUSTOMERS = make_customers(100)


def infer_customer_schema(label="churn", **options):
    table = InMemoryTable.read(resolve_table(CUSTOMERS, "t.csv"), TableOptions(), [label])
    return infer_schema(table, ColumnOptions(label, **options), is_regression=False)


def test_infer_schema_assigns_role_to_each_column():
    schema = infer_customer_schema("Churn")
    assert schema.roles == ["id", *["category"] * 3, "number", "number", "date", "label"]
    assert schema.get_id_names() == ["customer"]


def test_stated_role_survives_replace_roles():
    schema = infer_customer_schema(categorical=["tenure"], drop=["customer"])
    revised = schema.replace_roles({0: "group", 4: "number", 5: "category"})
    assert [revised.roles[i] for i in (0, 4, 5)] == ["drop", "category", "category"]
    assert schema.roles[5] == "number"


def test_infer_schema_sets_locale_formats_on_copies():
    CUSTOMERS.to_csv("t.csv", index=False, sep=";", decimal=",")
    table = InMemoryTable.read(resolve_input_files("t.csv"), TableOptions(), ["churn"])
    schema = infer_schema(table, ColumnOptions("churn"), is_regression=False)
    assert schema.columns[5].locale_format == schema.columns[1].locale_format == ","
    assert {column.locale_format for column in table.columns} == {None}


@pytest.mark.parametrize("option", ["label", "drop", "group_column"])
def test_infer_schema_rejects_unknown_column(option):
    with pytest.raises(InputError, match=f"no column 'absent'.*`{option}`"):
        infer_customer_schema(**{option: ["absent"] if option == "drop" else "absent"})


@pytest.mark.parametrize(("option", "value"), [("time_column", "plan"), ("numeric", ["plan"])])
def test_infer_schema_rejects_stated_type_that_values_lack(option, value):
    with pytest.raises(ParameterError) as raised:
        infer_customer_schema(**{option: value})
    assert (raised.value.parameter, raised.value.value) == (option, "plan")
