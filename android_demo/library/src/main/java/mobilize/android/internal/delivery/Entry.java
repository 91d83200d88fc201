package mobilize.android.internal.delivery;

import java.net.URI;
import java.util.Locale;
import java.util.Map;
import mobilize.android.Backend;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Text;

/** A bundle that can be downloaded, as a catalog lists it. docs/formats.md has the keys. */
public final class Entry {
    final Map<String, Object> fields;
    final String url;
    final String sha256;
    final long size;
    final long cacheBytes;
    /** 0 if it isn't stated, like {@link #threads} and {@link #context}. */
    final long ramBytes;
    final int threads;
    final int context;
    /** Null if the entry names none that this library has. */
    final Backend backend;

    /** Throws IllegalArgumentException for an entry that can't be used. */
    public Entry(Map<String, Object> fields) {
        this.fields = fields;
        url = requireHttps(Json.text(fields.get("url")));
        sha256 = Json.text(fields.get("sha256")).trim().toLowerCase(Locale.ROOT);
        size = count("size_bytes", 0, 1L << 40);
        cacheBytes = count("cache_bytes", size, 1L << 41);
        ramBytes = count("ram_bytes", 0, 1L << 41);
        threads = (int) count("threads", 0, 256);
        context = (int) count("context", 0, Integer.MAX_VALUE);
        String named = Json.text(fields.get("backend"));
        backend = named.equalsIgnoreCase("cpu") ? Backend.CPU : named.equalsIgnoreCase("gpu") ? Backend.GPU : null;
        if (!sha256.matches("[0-9a-f]{64}") || size == 0) {
            throw new IllegalArgumentException(url + " needs its size in bytes, and its SHA-256 as 64 digits.");
        }
    }

    private long count(String key, long otherwise, long most) {
        long count = fields.get(key) == null ? otherwise : Json.integer(fields.get(key), -1);
        if (count < 0 || count > most) {
            throw new IllegalArgumentException("The `" + key + "` of " + url + " must be a number up to " + most + ".");
        }
        return count;
    }

    public static String requireHttps(String url) {
        URI parsed = URI.create(url);
        if (!"https".equalsIgnoreCase(parsed.getScheme()) || parsed.getRawAuthority() == null) {
            throw new IllegalArgumentException("\"" + Text.brief(url) + "\" is not an https:// address.");
        }
        return url;
    }

    boolean isSameFileAs(Entry other) {
        return other != null && sha256.equals(other.sha256);
    }
}
