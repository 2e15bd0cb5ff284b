def nearest(queries, keys):
    return queries.means @ keys.means.mT
