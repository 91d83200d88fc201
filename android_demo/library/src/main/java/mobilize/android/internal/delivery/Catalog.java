package mobilize.android.internal.delivery;

import static java.nio.charset.StandardCharsets.UTF_8;

import android.os.Build;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.net.HttpURLConnection;
import java.net.URL;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.concurrent.TimeUnit;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.bundle.Bundle;

/** The list of bundles that an app's maker publishes. */
final class Catalog {
    private static final int MAX_BYTES = 1 << 20;

    private Catalog() {}

    /** Fetches a catalog, and returns the entries that fit in {@code ramBytes}, best first. There is at least one. */
    static List<Entry> fitting(String url, long ramBytes, Task task) {
        List<Entry> entries;
        try {
            entries = read(url, fetch(url, task));
        } catch (IOException e) {
            throw Http.failure(url, e);
        } catch (IllegalArgumentException e) {
            throw new MobilizeException(Kind.CATALOG, "The catalog " + url + " can't be used. " + e.getMessage(), e);
        }
        if (entries.isEmpty()) {
            throw new MobilizeException(Kind.CATALOG, url + " lists no bundle for this version of the app. Update it.");
        }
        long least = entries.stream().mapToLong(entry -> entry.ramBytes).min().getAsLong();
        if (least > ramBytes) {
            throw Launcher.lowMemory(least, ramBytes);
        }
        entries.removeIf(entry -> entry.ramBytes > ramBytes);
        entries.sort(Comparator.comparing(entry -> !Json.listed(entry.fields.get("phones")).contains(Build.MODEL)));
        return entries;
    }

    private static String fetch(String url, Task task) throws IOException {
        long deadline = System.nanoTime() + TimeUnit.MILLISECONDS.toNanos(2L * Http.timeoutMillis);
        HttpURLConnection connection = Http.get(url, 0);
        try {
            InputStream in = connection.getInputStream();
            ByteArrayOutputStream text = new ByteArrayOutputStream();
            byte[] buffer = new byte[1 << 14];
            for (int count = in.read(buffer); count >= 0; count = in.read(buffer)) {
                task.check();
                text.write(buffer, 0, count);
                if (text.size() > MAX_BYTES) {
                    throw new IllegalArgumentException("It is larger than 1 MiB.");
                } else if (System.nanoTime() > deadline) {
                    throw new IOException("it takes too long");
                }
            }
            return new String(text.toByteArray(), UTF_8);
        } finally {
            connection.disconnect();
        }
    }

    /** Leaves out the entries for a later runtime or another backend, whatever else they hold. */
    private static List<Entry> read(String url, String text) throws IOException {
        Object document = Json.parse(text);
        if (Json.integer(Json.at(document, "schema"), 0) != Shared.CATALOG_SCHEMA
                || !(Json.at(document, "bundles") instanceof List)) {
            throw new IllegalArgumentException("It needs \"schema\": " + Shared.CATALOG_SCHEMA + " and its `bundles`.");
        }
        List<Entry> entries = new ArrayList<>();
        for (Object listed : Json.list(Json.at(document, "bundles"))) {
            boolean isKnown = Json.text(Json.at(listed, "backend")).matches("(?i)|cpu|gpu");
            if (isKnown && Bundle.runsOn(Json.text(Json.at(listed, "runtime")))) {
                String place = Json.text(Json.at(listed, "url")).trim().replace(" ", "%20");
                if (place.isEmpty()) {
                    throw new IllegalArgumentException("An entry has no `url`: " + Text.brief(Json.write(listed)));
                }
                entries.add(new Entry(Json.with(Json.map(listed), "url", new URL(new URL(url), place).toString())));
            }
        }
        return entries;
    }
}
