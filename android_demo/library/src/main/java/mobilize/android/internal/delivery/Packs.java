package mobilize.android.internal.delivery;

import android.content.res.AssetManager;
import java.io.File;
import java.io.FileNotFoundException;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.util.Map;
import java.util.Scanner;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.Progress.Stage;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;

/**
 * The bundle that is installed with the app: one asset in each of Google Play's packs, or one in the APK. Another
 * asset lists them. The runtime needs a file, so the parts are joined into one.
 */
final class Packs {
    final String sha256;
    final long ramBytes;
    private final AssetManager assets;
    private final Map<String, Object> listing;
    private final long size;

    Packs(AssetManager assets) throws IOException {
        this.assets = assets;
        try (Scanner text = new Scanner(open(Shared.PACKS_LISTING), "UTF-8")) {
            listing = Json.map(Json.parse(text.useDelimiter("\\A").next()));
        }
        if (Json.integer(listing.get("schema"), 0) != Shared.PACKS_SCHEMA) {
            throw new MobilizeException(Kind.UNSUPPORTED, "The app's packs were written for a newer library.");
        }
        sha256 = Json.text(listing.get("sha256"));
        size = Json.integer(listing.get("size_bytes"), 0);
        ramBytes = Json.integer(listing.get("ram_bytes"), size);
    }

    /** Returns once the install has its bundle, checked against the hash. */
    void into(Install install, Task task) throws IOException {
        if (!install.fill(size, Json.integer(listing.get("cache_bytes"), size), task, file -> complete(file, task))) {
            throw new MobilizeException(
                    Kind.DAMAGED, "The model that came with the app is damaged. Install the app again.");
        }
    }

    private boolean complete(File partial, Task task) throws IOException {
        long have = partial.length();
        long at = 0;
        byte[] buffer = new byte[1 << 20];
        try (FileOutputStream out = new FileOutputStream(partial, true)) {
            for (Object part : Json.list(listing.get("parts"))) {
                try (InputStream in = open((String) part)) {
                    while (at < have && in.available() > 0) {
                        at += in.skip(Math.min(have - at, in.available()));
                    }
                    for (int count = in.read(buffer); count >= 0; count = in.read(buffer)) {
                        out.write(buffer, 0, count);
                        at += count;
                        task.report(Stage.COPYING, at, size);
                    }
                }
            }
            out.getFD().sync();
        }
        return have == 0;
    }

    private InputStream open(String asset) throws IOException {
        try {
            return assets.open(asset);
        } catch (FileNotFoundException e) { // as when a tool has copied the app to this phone without its packs
            throw new MobilizeException(Kind.DAMAGED, "A part of the model didn't come with the app. Install the app "
                    + "again, from Google Play or from its app bundle.", e);
        }
    }
}
