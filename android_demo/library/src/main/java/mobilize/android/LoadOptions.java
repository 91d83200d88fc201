package mobilize.android;

import java.util.function.Consumer;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.delivery.Order;

/** How to get and load a model. None of these needs setting. Each method returns this object. */
public final class LoadOptions {
    private Consumer<Order> settings = order -> order.listener = progress -> {};

    /** The backend to try first, if the bundle runs on it. By default it is the catalog's, or else the bundle's. */
    public LoadOptions backend(Backend backend) {
        return with(order -> order.backend = backend);
    }

    /** Tries a GPU that has failed before. Otherwise that waits until the model, the app or the system changes. */
    public LoadOptions retryGpu(boolean retry) {
        return with(order -> order.retriesGpu = retry);
    }

    /** The CPU's threads. By default they are the catalog's, or else the runtime's. */
    public LoadOptions threads(int threads) {
        Ranges.require("threads", threads, 1, Shared.MAX_THREADS);
        return with(order -> order.threads = threads);
    }

    /**
     * Lowers the cap on a chat's tokens. That saves memory only with a GPU bundle, and the check of memory doesn't
     * count the saving.
     */
    public LoadOptions context(int tokens) {
        Ranges.require("context", tokens, 1, Integer.MAX_VALUE);
        return with(order -> order.context = tokens);
    }

    /** Loads a model even if it needs more than half of the phone's RAM. */
    public LoadOptions ignoreMemory(boolean ignore) {
        return with(order -> order.ignoresMemory = ignore);
    }

    /** Downloads over a metered network too. Otherwise a download waits for another, such as Wi-Fi. */
    public LoadOptions allowMetered(boolean allow) {
        return with(order -> order.overMetered = allow);
    }

    /**
     * Frees most of a downloaded CPU bundle once its weight cache exists, which nearly halves its storage. The model is
     * then downloaded again if that cache is lost, as when the app moves to a library with another LiteRT-LM.
     */
    public LoadOptions saveStorage(boolean save) {
        return with(order -> order.savesStorage = save);
    }

    /** The listener is called on a background thread, at each new stage and percent. */
    public LoadOptions onProgress(Consumer<Progress> listener) {
        return with(order -> order.listener = listener);
    }

    private LoadOptions with(Consumer<Order> setting) {
        settings = settings.andThen(setting);
        return this;
    }

    Order orderFor(Source source) {
        Order order = new Order();
        source.describe.andThen(settings).accept(order);
        return order;
    }
}
