/**
 * Runs a bundle from mobilize in an app. Start at {@link mobilize.android.Model#load}. Only this package is public.
 */
@NullMarked
package mobilize.android;

import org.jspecify.annotations.NullMarked;
