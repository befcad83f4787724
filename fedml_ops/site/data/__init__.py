"""From a site's files to its units: identities, splits, partitions and the vitals cohort."""
