package mobilize.android;

import java.io.File;
import java.util.function.Consumer;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.delivery.Entry;
import mobilize.android.internal.delivery.Order;

/**
 * Where a model comes from. A downloaded one has a name of the app's choice. The phone keeps one model for each name,
 * so a new address or hash under the same name replaces the old model.
 */
public final class Source {
    final Consumer<Order> describe;

    private Source(Consumer<Order> describe) {
        this.describe = describe;
    }

    /** A bundle that the app can read. It is neither copied nor changed. */
    public static Source file(File bundle) {
        File absolute = bundle.getAbsoluteFile();
        return new Source(order -> order.file = absolute);
    }

    /** The bundle in the packs that {@code mobilize library --packs} wrote. */
    public static Source packs() {
        return new Source(order -> {});
    }

    /** One bundle, over HTTPS. A load waits until the phone has this very file. */
    public static Source download(String name, String url, String sha256, long sizeBytes) {
        Entry entry = new Entry(Json.object("url", url, "sha256", sha256, "size_bytes", sizeBytes));
        return named(name, order -> order.download = entry);
    }

    /**
     * The best bundle of a catalog that fits this phone. Once the phone has a model, a load uses that at once, and
     * looks for a better one in the background. The first load after that has arrived takes it over, if it answers.
     */
    public static Source catalog(String name, String url) {
        Entry.requireHttps(url);
        return named(name, order -> order.catalog = url);
    }

    private static Source named(String name, Consumer<Order> describe) {
        if (!name.matches("[A-Za-z0-9_-]{1,64}")) {
            throw new IllegalArgumentException("A model's name has 1 to 64 letters, digits, - or _, unlike " + name);
        }
        return new Source(describe.andThen(order -> order.name = name));
    }
}
