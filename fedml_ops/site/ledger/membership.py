"""Which units of an extract may be charged to its declared accounts. The others add zero.

Every unit that was ever charged is known to the accounts that paid. It takes part only in runs
that all of those pay for, so each one's total and budget hold for it. Nothing here leaves the site.
"""

from dataclasses import dataclass

import numpy as np

from fedml_ops.site.data.identity import LARGE_OVERLAP, Fingerprints, Hashes, Mask, stored_forms
from fedml_ops.site.ledger.accounts import DataIdentity, Hits, Index


@dataclass(frozen=True)
class Membership:
    is_member: Mask
    news: dict[str, Hashes]
    """What the first account has yet to learn, by `Kind`. Empty if there is nothing."""
    notes: tuple[str, ...] = ()
    refusal: str | None = None
    """Why the extract cannot be used as it is declared."""
    is_all_new: bool = False
    """No declared account knows any of its units."""


def membership(index: Index, identity: DataIdentity) -> Membership:
    records = identity.records
    own = [index.ids[name] for name in index.paying(identity) if name in index.ids]
    if records.is_grouped:
        hits = index.patient_hits(identity)
        is_known = _known(records, hits, own)
        telling = records.single_keys(records.is_long & ~is_known[records.owners])
        by_note = index.lookup("anchors").hits(telling)
        is_renamed = _known(records, by_note, own) & (not identity.new_ids)
        known_notes = _notes_under_new_ids(index, identity, hits, own)
        by_record = index.unowned_texts.hits(records.single_keys())
        hits = Hits(*map(np.concatenate, zip(hits, by_note, by_record, strict=True)))
        is_telling = np.ones(records.units, bool)
    else:
        hits = index.lookup("texts").hits(records.keys)
        is_known, is_telling = _known(records, hits, own), records.copies[:, 0] == 0
        is_renamed, known_notes = np.zeros(records.units, bool), 0
        # Further copies of a text are a stock phrase, which the sites of one run may all have.
        siblings = [index.ids[name] for name in identity.siblings if name in index.ids]
        is_stock = is_known[hits.units] | np.isin(hits.accounts, siblings)
        hits = hits.where(is_telling[hits.units] | ~is_stock)

    others = _beyond_their_sites(index, identity, hits.where(~np.isin(hits.accounts, own)), own)
    is_foreign, notes, refusal = records.marking(others.units), [], None
    if is_foreign.any():
        ids, counts = np.unique(others.accounts, return_counts=True)
        names = [index.names[id] for id in ids[np.argsort(-counts, kind="stable")]]
        notes.append(_foreign(identity, is_foreign, names, is_known))
        refusal = notes[-1] if _is_most(is_foreign) or _is_most(is_foreign[is_telling]) else None
    if is_renamed.any():
        finding = _renamed(identity, f"{is_renamed.sum():,} patient(s)")
        notes.append(f"{finding} Until then they add zero.")
        refusal = finding if _is_most(is_renamed) else refusal
    if not refusal and known_notes >= max(1, LARGE_OVERLAP * len(records.texts)):
        notes.append(refusal := _renamed(identity, f"{known_notes:,} rows"))
    is_member = ~(is_foreign | is_renamed | identity.left_out)
    news = _news(index, identity, records.select(is_member), own)
    is_all_new = not _known(records, hits, own).any()
    return Membership(is_member, news, tuple(notes), refusal, is_all_new)


def lesson(index: Index, identity: DataIdentity) -> dict[str, Hashes]:
    """The patients of the records that the first account knows without them."""
    records, first = identity.records, index.ids.get(identity.accounts[0])
    if first is None or not records.is_grouped:
        return {}
    is_taught = _known(records, index.unowned_texts.hits(records.single_keys()), [first])
    return _news(index, identity, records.select(is_taught), [first])


def _known(records: Fingerprints, hits: Hits, accounts: list[int]) -> Mask:
    return records.marking(hits.units[np.isin(hits.accounts, accounts)])


def _is_most(mask: Mask) -> bool:
    return bool(2 * mask.sum() >= len(mask))


def _beyond_their_sites(index: Index, identity: DataIdentity, others: Hits, own: list[int]) -> Hits:
    """A person may be at as many of the pipeline's sites as all their runs were priced for."""
    priced = index.sites_per_person
    most = min(identity.sites_per_person, *(priced[id] or np.inf for id in own), np.inf)
    if most == 1 or not len(others.units):
        return others
    others = Hits(*np.unique(np.stack(others), axis=1))
    allowed = np.full(identity.records.units, most)
    siblings = {index.ids.get(name) for name in identity.siblings}
    limits = [(priced[id] or most) if id in siblings else 1 for id in others.accounts.tolist()]
    np.minimum.at(allowed, others.units, limits)
    accounts = 1 + np.bincount(others.units, minlength=len(allowed))
    return others.where((accounts > allowed)[others.units])


def _notes_under_new_ids(index: Index, identity: DataIdentity, by_id: Hits, own: list[int]) -> int:
    """A short note identifies nobody, but many known ones under unknown ids are no chance."""
    records = identity.records
    has_new_id = ~records.marking(by_id.units)
    hits = index.lookup("owned texts").hits(records.single_keys(has_new_id[records.owners]))
    return len(hits.where(~np.isin(hits.accounts, own if identity.new_ids else [])).units)


def _news(
    index: Index, identity: DataIdentity, members: Fingerprints, own: list[int]
) -> dict[str, Hashes]:
    hashes = {"texts": stored_forms(members.records)}
    if members.is_grouped:
        hashes["owned texts"] = hashes["texts"]
        hashes["patients"] = stored_forms(members.patients)
        hashes["anchors"] = stored_forms(members.texts[members.is_anchor, :1].repeat(2, axis=1))
    for kind in hashes:
        for (account, site), known in index.sets[kind].items():
            if account in own and site in ("", identity.site):
                hashes[kind] = np.setdiff1d(hashes[kind], known, assume_unique=True)
    return hashes if any(map(len, hashes.values())) else {}


def _foreign(identity: DataIdentity, is_foreign: Mask, names: list[str], is_known: Mask) -> str:
    needed = [*identity.accounts, *names] if is_known.any() else names
    coincide = " If only their ids coincide, set data.local_ids: true."
    return (
        f"{identity.owner} has {is_foreign.sum():,} of {len(is_foreign):,} units that belong to "
        f"account {', '.join(map(repr, names))}. That account does not pay for this run, so "
        f"they add zero. To use them, set `{identity.id_line(needed)}`."
        + (coincide if identity.site and identity.records.is_grouped else "")
    )


def _renamed(identity: DataIdentity, what: str) -> str:
    return (
        f"{identity.owner} has {what} whose notes the ledger knows under other ids. A budget and a "
        "withdrawal follow the id, so export them with the ids that they had. If that cannot be "
        "done, name their account in data.id and set `data.new_ids: true`."
    )
