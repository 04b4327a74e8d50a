"""Generators of tables with high-cardinality categories, timestamps, free text and informative ratios.

Each generator takes a random generator and a row count, and returns a frame whose last column is ``target``.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import expit

_START_TIME = np.datetime64("2023-01-02", "us")  # a Monday
_DAY_COUNT = 730

_SENIORITY_EFFECTS = {
    "": 0.0, "senior": 0.25, "junior": -0.2, "lead": 0.33, "assistant": -0.25, "sr.": 0.25, "trainee": -0.4,
    "principal": 0.45, "associate": -0.08, "chief": 0.65,
}  # fmt: skip
_JOB_FIELDS = (
    "sales,software,marketing,finance,operations,customer service,data,project,warehouse,clinical,hr,legal,"
    "retail,network,quality,product,payroll,security,research,logistics,maintenance,tax,design,purchasing,"
    "insurance,construction,laboratory,catering,compliance,transport,electrical,media,pharmacy,property"
)
_JOB_ROLES = (
    "manager,engineer,analyst,specialist,coordinator,administrator,consultant,technician,officer,director,"
    "supervisor,clerk,adviser,developer,representative,planner,auditor,architect,operator,inspector"
)
_JOB_SUFFIXES = ("", " II", " (remote)", " - part time", " III", " - night shift", " (contract)", ", EMEA")

_REVIEW_SUBJECTS = "质量 物流 包装 客服 做工 外观 材质 性价比 售后 手感 颜色 配件 效果 说明书 电池 屏幕"
_REVIEW_ADVERBS = "很 非常 比较 有点 真的 特别 还算 太"
_POSITIVE_WORDS = "好 满意 棒 给力 靠谱 出色 理想 省心 到位 完美 优秀 让人放心 令人惊喜 值得称赞"
_NEGATIVE_WORDS = "差 失望 糟糕 一般 坑人 离谱 敷衍 差劲 糟心 粗糙 马虎 让人无语 令人生气 难以接受"
_NEUTRAL_CLAUSES = (
    "昨天收到的 给家里人买的 第二次购买 用了一个星期 朋友推荐的 活动时下单 还没开始用 过几天再来追评 "
    "好久才来评价 和图片差不多 对比了好几家 放在办公室用"
)


def generate_shop_sales(rng: Generator, row_count: int) -> pl.DataFrame:
    """Return log sales with additive effects of 2,000 shops and 400 products, and an uninformative code."""
    shop, product = _sample_zipf(rng, 2000, row_count), _sample_zipf(rng, 400, row_count)
    region = rng.integers(12, size=2000)[shop]
    price = rng.lognormal(2.5, 0.7, 400)[product]
    discount = rng.choice([0, 0.1, 0.2, 0.4], row_count, p=[0.7, 0.15, 0.1, 0.05])
    floor_area = rng.lognormal(5, 0.5, 2000).round()[shop]
    log_sales = (
        rng.normal(0, 0.6, 2000)[shop]
        + rng.normal(0, 0.4, 400)[product]
        + rng.normal(0, 0.2, 12)[region]
        + 0.4 * np.log(floor_area)
        - 0.3 * np.log(price)
        + discount * rng.normal(1.5, 0.4, 12)[region]
        + 0.45 * rng.standard_t(6, row_count)
    )
    return pl.DataFrame(
        {
            "shop": _format_codes(rng, "S", shop),
            "product": _format_codes(rng, "P", product),
            "region": _format_codes(rng, "R", region),
            "batch": _format_codes(rng, "B", rng.integers(4000, size=row_count)),
            "price": (price * (1 - discount)).round(2),
            "discount": discount,
            "floor_area": _insert_missing(rng, floor_area, 0.1),
            "target": log_sales,
        }
    )


def generate_shop_slopes(rng: Generator, row_count: int) -> pl.DataFrame:
    """Return log demand, whose intercept and slopes on price and temperature differ among 600 shops."""
    shop = _sample_zipf(rng, 600, row_count, exponent=0.8)
    log_price, temperature = rng.normal(0, 0.3, row_count), rng.normal(14, 8, row_count)
    is_promoted = rng.random(row_count) < expit(-1.5 - 3 * log_price)
    log_demand = (
        rng.normal(3, 0.5, 600)[shop]
        + rng.normal(-1.2, 0.9, 600)[shop] * log_price
        + rng.normal(0.1, 0.25, 600)[shop] * np.tanh((temperature - 14) / 10)
        + 0.3 * is_promoted
        + rng.normal(0, 0.4, row_count)
    )
    return pl.DataFrame(
        {
            "shop": _format_codes(rng, "S", shop),
            "price": (10 * np.exp(log_price)).round(2),
            "temperature": _insert_missing(rng, temperature.round(1), 0.03),
            "is_promoted": is_promoted,
            "stock": rng.poisson(40, row_count),
            "target": log_demand,
        }
    )


def generate_hourly_rentals(rng: Generator, row_count: int) -> pl.DataFrame:
    """Return overdispersed counts with hour, weekday, season, trend and weather effects at eight stations."""
    seconds = rng.integers(_DAY_COUNT * 86_400, size=row_count)
    day, hour = seconds // 86_400, seconds % 86_400 / 3600
    station = _sample_zipf(rng, 8, row_count)
    is_day_off = (day % 7 >= 5) | (rng.random(_DAY_COUNT) < 0.03)[day]  # weekends and unlisted holidays
    commute = np.exp(-(((hour - 8.2) / 1.3) ** 2)) + np.exp(-(((hour - 17.6) / 1.8) ** 2))
    daytime = np.exp(-(((hour - 14) / 5.5) ** 2))
    temperature = 12 - 10 * np.cos(2 * np.pi * day / 365) + 4 * daytime + rng.normal(0, 3, _DAY_COUNT)[day]
    rainfall = rng.exponential(2, row_count) * (rng.random(row_count) < rng.beta(0.4, 2, _DAY_COUNT)[day])
    mean_count = (0.1 + np.where(is_day_off, 1.2 * daytime, 0.5 * daytime + 1.3 * commute)) * np.exp(
        rng.normal(3, 0.4, 8)[station]
        + rng.normal(0, 0.08, 7)[day % 7]
        + rng.normal(0, 0.1, _DAY_COUNT)[day]
        + 0.3 * day / _DAY_COUNT
        - ((temperature - 22) / 22) ** 2
        - 0.4 * np.log1p(rainfall)
    )
    return pl.DataFrame(
        {
            "time": _START_TIME + seconds.astype("timedelta64[s]"),
            "station": _format_codes(rng, "ST", station),
            "temperature": temperature.round(1),
            "rainfall": rainfall.round(1),
            "target": rng.poisson(mean_count * rng.gamma(12, 1 / 12, row_count)).astype(float),
        }
    )


def generate_job_salaries(rng: Generator, row_count: int) -> pl.DataFrame:
    """Return log salaries that depend on the words of a job title, the employer and the experience."""
    seniorities, fields, roles = list(_SENIORITY_EFFECTS), _JOB_FIELDS.split(","), _JOB_ROLES.split(",")
    seniority, field, role = (_sample_zipf(rng, len(w), row_count) for w in (seniorities, fields, roles))
    suffix = _sample_zipf(rng, len(_JOB_SUFFIXES), row_count, exponent=2)
    letter_cases = rng.choice(3, row_count, p=[0.7, 0.25, 0.05])
    titles = []
    for i in range(row_count):
        title = f"{seniorities[seniority[i]]} {fields[field[i]]} {roles[role[i]]}".strip()
        if rng.random() < 0.04:  # a typing error
            index = rng.integers(len(title))
            title = title[:index] + title[index + 1 :]
        titles.append((title.title(), title, title.upper())[letter_cases[i]] + _JOB_SUFFIXES[suffix[i]])
    seniority_effect = np.array(list(_SENIORITY_EFFECTS.values()))[seniority]
    experience = rng.gamma(3, 3 * np.exp(seniority_effect))
    employer, city = _sample_zipf(rng, 1500, row_count), _sample_zipf(rng, 60, row_count)
    log_salary = (
        10.4
        + seniority_effect
        + rng.normal(0, 0.18, len(fields))[field]
        + rng.normal(0, 0.22, len(roles))[role]
        + rng.normal(0, 0.1, (len(fields), len(roles)))[field, role]
        + rng.normal(0, 0.1, len(_JOB_SUFFIXES))[suffix]
        + rng.normal(0, 0.12, 1500)[employer]
        + rng.normal(0, 0.1, 60)[city]
        + 0.15 * np.log1p(experience)
        + 0.2 * rng.standard_t(6, row_count)
    )
    return pl.DataFrame(
        {
            "title": titles,
            "employer": _format_codes(rng, "E", employer),
            "city": _format_codes(rng, "C", city),
            "experience": _insert_missing(rng, experience.round(), 0.15),
            "target": log_salary,
        }
    )


def generate_chinese_reviews(rng: Generator, row_count: int) -> pl.DataFrame:
    """Return whether a product is recommended, with a short Chinese review that may have negations."""
    subjects, adverbs, neutral_clauses = map(str.split, (_REVIEW_SUBJECTS, _REVIEW_ADVERBS, _NEUTRAL_CLAUSES))
    words_by_polarity = _NEGATIVE_WORDS.split(), _POSITIVE_WORDS.split()
    seller, delivery_days = _sample_zipf(rng, 300, row_count), 1 + rng.poisson(2.5, row_count)
    satisfaction = rng.normal(1.2, 0.5, 300)[seller] - 0.2 * delivery_days + rng.normal(0, 1.5, row_count)
    reviews = []
    for positive_probability in expit(1.3 * satisfaction):
        clauses = []
        for draws in rng.random((1 + rng.poisson(2), 6)).tolist():
            if draws[0] < 0.3:
                clauses.append(_select_word(neutral_clauses, draws[1]))
                continue
            is_positive, is_negated = bool(draws[1] < positive_probability), draws[2] < 0.15
            modifier = "不" if is_negated else _select_word(adverbs, draws[3])
            adjective = _select_word(words_by_polarity[is_positive != is_negated], draws[4])
            clauses.append(_select_word(subjects, draws[5]) + modifier + adjective)
        reviews.append("\N{FULLWIDTH COMMA}".join(clauses) + "。")
    return pl.DataFrame(
        {
            "review": reviews,
            "seller": _format_codes(rng, "S", seller),
            "price": rng.lognormal(4.5, 0.9, row_count).round(1),
            "delivery_days": delivery_days,
            "target": (rng.random(row_count) < expit(1.5 * satisfaction)).astype(int),
        }
    )


def generate_company_defaults(rng: Generator, row_count: int) -> pl.DataFrame:
    """Return defaults that depend on financial ratios, with only the amounts as columns."""
    sector, assets = _sample_zipf(rng, 10, row_count), rng.lognormal(7, 1.5, row_count)
    leverage, margin = 1.3 * rng.beta(3, 4, row_count), 0.05 + 0.07 * rng.standard_t(5, row_count)
    liquidity, age = rng.lognormal(-1.5, 0.8, row_count), rng.gamma(2, 7, row_count).round()
    revenue = assets * rng.lognormal(rng.normal(0, 0.3, 10)[sector], 0.5)
    log_odds = (
        -3.8
        + 3 * leverage
        + 1.2 * (leverage > 0.7) * (margin < 0)
        - 1.2 * np.tanh(margin / 0.1)
        - 0.6 * np.log(liquidity)
        - 0.3 * np.log1p(age)
        + rng.normal(0.8, 0.3, 10)[sector]
        + rng.normal(0, 0.7, row_count)
    )
    return pl.DataFrame(
        {
            "assets": assets.round(1),
            "liabilities": (assets * leverage).round(1),
            "revenue": revenue.round(1),
            "costs": (revenue * (1 - margin)).round(1),
            "cash": _insert_missing(rng, (assets * leverage * liquidity).round(1), 0.05),
            "inventory": (revenue * rng.beta(2, 10, row_count)).round(1),
            "employee_count": 1 + rng.poisson(revenue / rng.lognormal(4.5, 0.5, row_count)),
            "age": age,
            "sector": _format_codes(rng, "N", sector),
            "target": (rng.random(row_count) < expit(log_odds)).astype(int),
        }
    )


GENERATORS: dict[str, Callable[[Generator, int], pl.DataFrame]] = {
    "company-defaults": generate_company_defaults,
    "chinese-reviews": generate_chinese_reviews,
    "shop-slopes": generate_shop_slopes,
    "job-salaries": generate_job_salaries,
    "shop-sales": generate_shop_sales,
    "hourly-rentals": generate_hourly_rentals,
}


def _sample_zipf(rng: Generator, category_count: int, row_count: int, exponent: float = 1.0) -> NDArray[Any]:
    weights = np.arange(1.0, category_count + 1) ** -exponent
    return rng.choice(category_count, row_count, p=weights / weights.sum())


def _select_word(words: list[str], uniform_draw: float) -> str:
    """Map ``uniform_draw`` in [0, 1) to a word, with decreasing probability along ``words``."""
    return words[int(len(words) * uniform_draw**2)]


def _format_codes(rng: Generator, prefix: str, indices: NDArray[Any]) -> list[str]:
    """Return one string per index, permuted so that the sort order is independent of the frequency."""
    return [f"{prefix}{code:04d}" for code in rng.permutation(indices.max() + 1)[indices]]


def _insert_missing(rng: Generator, values: NDArray[Any], fraction: float) -> pl.Series:
    return pl.Series(np.where(rng.random(len(values)) < fraction, np.nan, values), nan_to_null=True)
