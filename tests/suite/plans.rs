//! Plans are cached on disk, and a large binary is planned in bounded memory.
